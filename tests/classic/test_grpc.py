"""TorchServe's gRPC inference service, on the real TorchServe and on surehand."""

import json
import re
from contextlib import contextmanager

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from classic.calls import DEADLY_ORDERS, ORDERS
from classic.stores import MAX_BYTES, wait_for_workers
from support.servers import at_once
from support.torchserve_grpc import call, channel_to, message, open_call

pytestmark = pytest.mark.slow

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

PREDICTIONS = {
    "bytes": {"model_name": "echo", "input": {"data": b"\x00\xff"}},
    "json stays bytes": {"model_name": "echo", "input": {"body": b'{"a": 1}'}},
    "no input": {"model_name": "echo"},
    "empty input": {"model_name": "echo", "input": {"data": b""}},
    "input with no name": {"model_name": "echo", "input": {"": b"x"}},
    "inputs named like headers": {"model_name": "echo", "input": {"explain": b"1", "é": b"2"}},
    "sequence id": {"model_name": "echo", "input": {"data": b"x"}, "sequence_id": "one"},
    "metadata": {"model_name": "echo", "metadata": [("x-show", "context"), ("explain", "True")]},
    "default version": {"model_name": "greeter", "input": {"body": b"x"}},
    "other version": {"model_name": "greeter", "model_version": "2.0", "input": {"body": b"x"}},
    "unknown version": {"model_name": "greeter", "model_version": "2"},
    "version in the name": {"model_name": "greeter/2.0"},
    "unknown model": {"model_name": "absent é\n"},
    "unknown model and version": {"model_name": "absent", "model_version": "1.0"},
    "no model": {"input": {"data": b"x"}},
}
STREAMS = {
    "text": ({"pieces": ["a", "é"], "last": "c"}, "OK", [b"a", "é".encode(), b"c"]),
    "json": ({"pieces": [{"piece": [1]}], "last": 2}, "OK", [b"[\n  1\n]", b"2"]),
    "empty pieces": ({"pieces": ["", "a"], "last": ""}, "OK", [b"", b"a", b""]),
    "an error before a piece": ({"pieces": [{"raise": 1}]}, "UNAVAILABLE", []),
    "an error after a piece": ({"pieces": ["a", {"raise": 1}]}, "UNAVAILABLE", [b"a"]),
    "a refusal after a piece": ({"pieces": ["a", {"refuse": 404}]}, "NOT_FOUND", [b"a"]),
}


def assert_same(pair, method, metadata=(), **fields):
    """Gives the outcome that both had."""
    content = message(method, **fields).SerializeToString()  # Once, as a map has no fixed order.
    theirs, ours = at_once(lambda server: call(server, method, metadata, content=content), pair)
    assert _UUID.sub("UUID", repr(ours)) == _UUID.sub("UUID", repr(theirs))
    return ours


def obey(order, model="moody"):
    return {"model_name": model, "input": {"data": json.dumps(order).encode()}}


@contextmanager
def streaming(server, order):
    content = message("StreamPredictions", **obey(order, "streamer")).SerializeToString()
    with channel_to(server.grpc_address) as channel:
        yield open_call(channel, "StreamPredictions", content)


def test_ping_gets_the_same_answer(pair):
    assert json.loads(*assert_same(pair, "Ping").messages) == {"status": "Healthy"}


@pytest.mark.parametrize("name", PREDICTIONS)
def test_a_call_gets_the_same_answer(pair, name):
    assert_same(pair, "Predictions", **PREDICTIONS[name])


@pytest.mark.parametrize("name", ORDERS)
def test_what_a_handler_does_gets_the_same_answer(pair, name):
    assert_same(pair, "Predictions", **obey(ORDERS[name]))


def test_a_call_that_ends_the_worker_gets_the_same_answer(pair):
    assert assert_same(pair, "Predictions", **obey(DEADLY_ORDERS["segfault"])).code == "INTERNAL"
    for server in pair:
        wait_for_workers(server)
    assert assert_same(pair, "Predictions", **obey({})).messages == [b"fine"]


@settings(max_examples=50)
@given(st.dictionaries(st.text(max_size=3), st.binary(max_size=8), max_size=3))
def test_any_inputs_arrive_the_same(pair, inputs):
    assert assert_same(pair, "Predictions", model_name="echo", input=inputs).code == "OK"


@pytest.mark.parametrize("name", ["unknown model", "unknown version", "no model"])
def test_a_stream_is_refused_in_the_same_way(pair, name):
    assert assert_same(pair, "StreamPredictions", **PREDICTIONS[name]).code == "INTERNAL"


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_has_the_same_messages_and_status(pair, name):
    order, code, messages = STREAMS[name]
    for server in pair:
        wait_for_workers(server)
    outcome = assert_same(pair, "StreamPredictions", **obey(order, "streamer"))
    assert (outcome.code, outcome.messages) == (code, messages)


def test_a_piece_arrives_before_the_handler_returns(pair, tmp_path):
    for name, server in pair._asdict().items():
        gate = tmp_path / name
        with streaming(server, {"pieces": ["a", {"hold": str(gate), "piece": "b"}]}) as replies:
            assert next(replies).prediction == b"a"
            gate.touch()
            assert [each.prediction for each in replies] == [b"b", b""]


def test_a_caller_who_leaves_is_dropped(pair, tmp_path):
    server = pair.surehand
    left = server.metric("requests_total", model="streamer", code="caller_left")
    restarts = server.metric("restarts_total", model="streamer")
    with streaming(server, {"pieces": ["a", {"hold": str(tmp_path / "gate")}]}) as replies:
        next(replies)
        replies.cancel()
    server.wait_for(lambda: not server.metric("queue_items", model="streamer"), "it to be dropped")
    (tmp_path / "gate").touch()
    assert call(server, "Predictions", **obey({"last": "a"}, "streamer")).messages == [b"a"]
    assert server.metric("requests_total", model="streamer", code="caller_left") == left + 1
    assert server.metric("restarts_total", model="streamer") == restarts


def test_a_caller_who_does_not_read_gets_an_error_and_holds_up_nobody(pair):
    server = pair.surehand
    with streaming(server, {"pieces": [{"size": 2**20}], "endless": True}) as replies:
        next(replies)
        assert call(server, "Predictions", **obey({"last": "a"}, "streamer")).messages == [b"a"]
        server.wait_for(lambda: not server.metric("queue_bytes", model="streamer"), "it to end")
        with pytest.raises(grpc.RpcError) as failure:
            list(replies)
    assert failure.value.code() == grpc.StatusCode.FAILED_PRECONDITION, failure.value


def test_any_handler_answers_either_method(pair):
    """On TorchServe, the first call ends the worker, and the second gets only one piece."""
    server = pair.surehand
    assert call(server, "StreamPredictions", **obey({})) == ("OK", "", [b"fine"])
    order = {"pieces": ["a", "b"], "last": "c"}
    assert call(server, "Predictions", **obey(order, "streamer")) == ("OK", "", [b"abc"])


@pytest.mark.parametrize("method", ["Predictions", "StreamPredictions"])
def test_an_error_status_after_a_piece_is_not_ok(pair, method):
    order = {"pieces": ["a"], "last": {"status": 500}}
    assert call(pair.surehand, method, **obey(order, "streamer"))[0] == "INTERNAL"


def test_continuous_batching_sends_every_step(pair):
    """TorchServe takes an open gRPC call for a closed one, and drops it after the first step."""
    order = {"pieces": ["a", "b"], "last": "c"}
    outcome = call(pair.surehand, "StreamPredictions", **obey(order, "stepping"))
    assert outcome == ("OK", "", [b"a", b"b", b"c"])


def test_too_large_a_message_is_refused(pair):
    fields = {"model_name": "echo", "input": {"data": bytes(MAX_BYTES)}}
    theirs, ours = (call(server, "Predictions", **fields).code for server in pair)
    assert theirs in ("CANCELLED", "RESOURCE_EXHAUSTED")  # It resets the stream.
    assert ours == "RESOURCE_EXHAUSTED"


def test_sequences_are_refused_by_name(pair):
    outcome = call(pair.surehand, "StreamPredictions2", model_name="echo", sequence_id="one")
    assert outcome.code == "UNIMPLEMENTED"
    assert "sequenceBatching" in outcome.details


def test_a_long_error_still_fits_in_the_status(pair):
    outcome = call(pair.surehand, "Predictions", model_name="é" * 20_000)
    assert outcome.code == "INTERNAL"
    assert outcome.details.endswith("é\norg.pytorch.serve.archive.model.ModelNotFoundException")
