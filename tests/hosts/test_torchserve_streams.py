"""Streams on real TorchServe, in whole batches and with its continuous batching."""

import copy
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from hosts.test_streams import HANDLER, all_events, piece
from support.probes import grpc_predictions
from support.servers import (
    at_once,
    describe,
    pack,
    plain_archive,
    sending,
    serve,
    stock_torchserve,
    surehand,
    wait_for,
)

CUT = (httpx.RemoteProtocolError, httpx.ReadError)
CONFIGS = {
    "continuous": "{continuousBatching: true, batchSize: 16, maxBatchDelay: 1}",
    "pairs": "{batchSize: 2, maxBatchDelay: 60000, responseTimeout: 4}",
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """One TorchServe with the archive `whole`, as `pack` writes it, and those of `CONFIGS`."""
    folder = tmp_path_factory.mktemp("streams")
    store = pack(HANDLER, folder, "--set", "chunk_timeout=3", name="whole").parent
    for name, config in CONFIGS.items():
        (folder / "config.yaml").write_text(config)
        plain_archive(HANDLER, store, "--config-file", folder / "config.yaml", name=name)
    properties = "load_models=all\ndefault_workers_per_model=1\nmetrics_mode=prometheus\n"
    properties += "model_metrics_auto_detect=true"
    with stock_torchserve(store, "whole", properties) as server:
        server.http.timeout = 30
        yield server


def model(stock, name):
    server = copy.copy(stock)
    server.name = name
    return server


@pytest.fixture(params=["whole", "continuous"])
def server(stock, request):
    return model(stock, request.param)


def until_cut(events):
    """Return the events of a response whose connection must close before its end."""
    got = []
    with pytest.raises(CUT):
        got.extend(events)
    return got


def test_a_piece_arrives_before_the_next_is_made(server, tmp_path):
    with server.stream(f"Good await:{tmp_path}/go day") as (response, events):
        assert response.headers["content-type"].startswith("text/event-stream")
        assert next(events) == piece("Good ")
        (tmp_path / "go").touch()
        assert list(events) == [piece("day "), "[DONE]"]


def test_the_v1_route_streams_and_other_requests_get_the_pieces_joined(server):
    body = {"instances": ["a", "b"], "parameters": {"upper": True}}
    assert all_events(server, body, path=server.v1_path) == [piece("A "), piece("B ", 1), "[DONE]"]
    assert server.predict(["a b", "c"]) == ["a b ", "c "]
    assert all_events(server, []) == all_events(server, [""]) == ["[DONE]"]
    for streamed in (False, True):
        answer = grpc_predictions(server, b'{"instances": ["a b"]}', streamed)
        assert answer == {"predictions": ["a b "]}


def test_a_failure_before_the_first_event_is_a_status(server):
    for body in ("refuse", ["a", {"not": "text"}], {"instances": ["a"], "parameters": {"no": 1}}):
        with server.stream(body) as (response, events):
            assert (response.status_code, next(events)["code"]) == (400, "invalid_input")


def test_a_failing_item_ends_only_its_own_stream(server):
    *events, last = all_events(server, ["a fail b", "c d e"])
    [good, failure] = [event for event in events if event["index"] == 0]
    assert (good, failure["code"], last) == (piece("a "), "model_failed", "[DONE]")
    assert [event["piece"] for event in events if event["index"] == 1] == ["c ", "d ", "e "]
    for name, labels in {
        "requests_total": {"code": "model_failed"},
        "first_piece_seconds_count": {},
    }.items():
        wait_for(lambda n=name, more=labels: server.metric(n, model=server.name, **more), name)


def test_streams_plain_requests_and_refusals_share_batches(server):
    def call(caller):
        words = [f"{caller}-{each} " for each in range(caller)]
        if caller % 3 == 0:
            return all_events(server, "".join(words)) == [*map(piece, words), "[DONE]"]
        if caller % 3 == 1:
            return server.predict(["".join(words)]) == ["".join(words)]
        with server.stream("refuse") as (response, _):
            return response.status_code == 400

    assert all(at_once(call, range(36)))


def test_an_answer_or_a_piece_may_exceed_max_response_size(server):
    size = 7_000_000
    assert len(server.predict([f"long:{size}"])[0]) == size
    assert all_events(server, f"long:{size} a") == [piece("x" * size), piece("a "), "[DONE]"]


def test_a_stream_is_limited_since_torchserve_buffers_what_is_not_read(stock):
    *events, failure, last = all_events(stock, "long:5000000 " * 20)
    assert (len(events), failure["code"], last) == (13, "too_large", "[DONE]")


def test_in_a_whole_batch_done_comes_at_once_and_the_response_ends_with_the_batch(stock, tmp_path):
    pairs = model(stock, "pairs")
    with ThreadPoolExecutor() as threads:
        long = threads.submit(all_events, pairs, f"a await:{tmp_path}/go b")
        with pairs.stream("c") as (_, events):
            assert [next(events), next(events)] == [piece("c "), "[DONE]"]
            rest = threads.submit(list, events)
            with pytest.raises(TimeoutError):
                rest.result(0.2)
            (tmp_path / "go").touch()
            assert rest.result() == []
        assert long.result() == [piece("a "), piece("b "), "[DONE]"]


def test_a_whole_batch_ends_before_the_response_timeout(stock):
    pairs = model(stock, "pairs")
    pid = describe(pairs)["workers"][0]["pid"]
    for *_, failure, last in at_once(lambda _: all_events(pairs, "a await:/no/such/file"), [0, 1]):
        assert (failure["code"], last) == ("deadline_exceeded", "[DONE]")
    assert describe(pairs)["workers"][0]["pid"] == pid


def test_a_whole_batch_runs_on_after_its_caller_has_left(stock, tmp_path):
    with stock.stream(f"mark:{tmp_path}/mark a await:{tmp_path}/go b c") as (_, events):
        next(events)
    (tmp_path / "go").touch()
    wait_for((tmp_path / "mark").exists, "the stream's end")
    assert (tmp_path / "mark").read_text() == "3"


def test_with_continuous_batching_requests_join_and_leave_between_steps(stock, tmp_path):
    server = model(stock, "continuous")
    with server.stream(f"a await:{tmp_path}/go b") as (_, events):
        assert next(events) == piece("a ")
        assert all_events(server, "c") == [piece("c "), "[DONE]"]
        assert server.predict(["d"]) == ["d "]
        script = f"mark:{tmp_path}/mark endless".encode()
        head = f"Content-Length: {len(script)}\r\nAccept: text/event-stream"
        with sending(server, script, head=head) as connection:
            assert b" 200 " in connection.recv(100)
        wait_for((tmp_path / "mark").exists, "the stream to be released", seconds=10)
        (tmp_path / "go").touch()
        assert list(events) == [piece("b "), "[DONE]"]
    wait_for(lambda: server.metric("requests_total", code="caller_left"), "the count")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["crash", "hang"])
def test_a_dead_worker_cuts_the_connection_and_nothing_is_repeated(stock, fault, tmp_path):
    server = model(stock, {"crash": "continuous", "hang": "whole"}[fault])
    with server.stream(f"a await:{tmp_path}/go {fault}") as (_, events):
        assert next(events) == piece("a ")
        (tmp_path / "go").touch()
        assert until_cut(events) == []
    assert server.predict(["b"]) == ["b "]


@pytest.mark.slow
def test_a_stream_whose_worker_is_scaled_down_does_not_start_again(stock):
    def scale(workers):
        query = {"min_worker": workers, "max_worker": workers, "synchronous": True}
        stock.http.put(f"{stock.management_url}/models/whole", params=query).raise_for_status()

    got = []
    with stock.stream("first endless") as (_, events):
        got.append(next(events))
        scale(0)
        scale(1)
        # A race in TorchServe decides whether it cuts the connection or queues the request again.
        with suppress(*CUT):
            while got[-1] != "[DONE]" and got.count(piece("first ")) == 1:
                got.append(next(events))
    assert got.count(piece("first ")) == 1
    assert got[-1] != "[DONE]" or got[-2]["code"] == "worker_died"


@pytest.mark.slow
def test_continuous_batching_with_two_workers_does_not_stall(stock):
    """TorchServe would not call the busy worker again until the idle one had a request."""

    def scale(workers):
        query = {"min_worker": workers, "max_worker": workers, "synchronous": True}
        stock.http.put(f"{stock.management_url}/models/continuous", params=query).raise_for_status()

    scale(0)
    scale(2)
    server = model(stock, "continuous")
    server.http = httpx.Client(timeout=10, trust_env=False)
    with server.http:
        assert all_events(server, "a b c") == [piece("a "), piece("b "), piece("c "), "[DONE]"]
    stock.wait_for(lambda: "Run one worker, or remove that key" in stock.log, "the warning")


@pytest.mark.slow
def test_surehand_serve_drains_streams(tmp_path):
    with (
        serve(HANDLER, "--workers", 1, host="torchserve") as server,
        server.stream(f"a await:{tmp_path}/go b") as (_, events),
    ):
        assert next(events) == piece("a ")
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "Stopping" in server.log, "the server to begin stopping")
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        (tmp_path / "go").touch()
        assert list(events) == [piece("b "), "[DONE]"]
        assert server.process.wait(30) == 0


def test_surehand_serve_refuses_continuous_batching(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIGS["continuous"])
    flags = ["--server", "torchserve", "--port", 0, "--config", tmp_path / "config.yaml"]
    result = surehand("serve", HANDLER, *flags)
    assert result.returncode
    assert "cannot run TorchServe with continuousBatching" in result.stdout
