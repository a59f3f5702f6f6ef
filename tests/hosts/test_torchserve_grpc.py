"""A `Handler` behind TorchServe's gRPC inference service, on both servers that have it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.torchserve_grpc import call, methods

V2 = b'{"id": "1", "inputs": [{"name": "x", "shape": [1], "datatype": "INT8", "data": [3]}]}'


@pytest.mark.parametrize("method", ["Predictions", "StreamPredictions"])
@pytest.mark.parametrize(
    "inputs",
    [
        {"data": b'{"instances": [1, "a"]}'},
        {"body": b"[1, 2]"},
        {"data": b"plain text"},
        {"data": b"\xff"},
        {"data": V2},
        {},
        {"text": b"a", "context": b"b"},
    ],
)
def test_a_call_gets_the_same_answer_as_on_torchserve(built_in, torchserve, method, inputs):
    ours, theirs = (
        call(server, method, model_name="model", input=inputs) for server in (built_in, torchserve)
    )
    assert ours.code == theirs.code == "OK"
    assert list(map(json.loads, ours.messages)) == list(map(json.loads, theirs.messages))


def test_an_error_is_a_status_where_torchserve_sends_it_as_the_answer(built_in, torchserve):
    inputs = {"data": b'["refuse"]'}
    ours, theirs = (
        call(server, "Predictions", model_name="model", input=inputs)
        for server in (built_in, torchserve)
    )
    assert (ours.code, theirs.code) == ("INVALID_ARGUMENT", "OK")
    assert json.loads(ours.details) == json.loads(*theirs.messages)


def test_the_handler_gets_the_calls_metadata(built_in):
    metadata = [("x-team", "search"), ("x-request-id", "mine")]
    inputs = {"data": b'["request"]'}
    outcome = call(built_in, "Predictions", metadata, model_name="model", input=inputs)
    [seen] = json.loads(*outcome.messages)
    assert (seen["id"], seen["headers"]["x-team"]) == ("mine", "search")


@pytest.mark.parametrize("method", ["Predictions", "StreamPredictions", "DescribeModel"])
def test_a_message_that_is_not_protobuf_is_refused(built_in, method):
    assert call(built_in, method, content=b"\xff").code == "INVALID_ARGUMENT"


@settings(max_examples=100)
@given(
    st.data(), st.sampled_from([b"", b"\n\x05model", b"\n\x05model\x1a"]), st.binary(max_size=12)
)
def test_no_message_causes_an_internal_error(built_in, data, start, rest):
    outcome = call(built_in, data.draw(st.sampled_from(sorted(methods()))), content=start + rest)
    assert outcome.code != "UNKNOWN"
    assert "internal_error" not in outcome.details


def test_torchserves_metrics_are_left_out_with_no_classic_archive(built_in):
    text = built_in.get("/metrics").text
    assert "surehand_workers_ready" in text
    assert "Requests2XX" not in text
    assert "ts_inference" not in text


def test_the_metrics_can_be_chosen_by_name(built_in):
    lines = built_in.get("/metrics?name[]=surehand_workers_ready&name[]=absent").text.splitlines()
    assert [line for line in lines if line[0] != "#"] == [
        'surehand_workers_ready{model="model"} 1.0'
    ]
