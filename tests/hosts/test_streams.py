"""Streams on the built-in server, with its faults."""

import itertools
import signal
from contextlib import ExitStack

import pytest

from support.servers import REPO, at_once, sending, serve, wait_for

HANDLER = REPO / "tests/support/scripted_stream.py"


@pytest.fixture(scope="module")
def server():
    with serve(HANDLER, "--set", "chunk_timeout=2", "--set", "workers=1") as server:
        yield server


def piece(text, index=0):
    return {"index": index, "piece": text}


def all_events(server, body, **how):
    with server.stream(body, **how) as (response, events):
        assert response.status_code == 200
        return list(events)


def test_a_piece_arrives_before_the_next_is_made(server, tmp_path):
    with server.stream(f"Good await:{tmp_path}/go day") as (response, events):
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.headers["x-request-id"]
        assert next(events) == piece("Good ")
        (tmp_path / "go").touch()
        assert list(events) == [piece("day "), "[DONE]"]


def test_the_time_to_the_first_piece_is_measured_for_streams_only(server):
    def read():
        names = ("first_piece_seconds_count", "first_piece_seconds_sum", "request_seconds_sum")
        return [server.metric(name) for name in names]

    before = read()
    server.predict(["a"])
    with server.stream("endless") as (_, events):
        list(itertools.islice(events, 100))  # These take half a second.
    wait_for(lambda: read()[0] > before[0], "the request's end")
    count, first, whole = (now - then for now, then in zip(read(), before))
    assert count == 1
    assert 0 < first < whole - 0.4


def test_the_v1_route_streams_and_other_requests_get_the_pieces_joined(server):
    body = {"instances": ["a", "b"], "parameters": {"upper": True}}
    assert all_events(server, body, path=server.v1_path) == [piece("A "), piece("B ", 1), "[DONE]"]
    assert server.predict(["a b", "c"]) == ["a b ", "c "]
    assert all_events(server, []) == all_events(server, [""]) == ["[DONE]"]


def test_a_failure_before_the_first_event_is_a_status(server):
    for body in ("refuse", ["a", {"not": "text"}], {"instances": ["a"], "parameters": {"no": 1}}):
        with server.stream(body) as (response, events):
            assert (response.status_code, next(events)["code"]) == (400, "invalid_input")


def test_the_way_to_stream_is_published(server):
    operation = server.get("/openapi.json").json()["paths"][f"/predictions/{server.name}"]["post"]
    assert "text/event-stream" in operation["responses"]["200"]["content"]
    refusal = server.post("/predictions/{}", json={"inputs": "a", "stream": True})
    assert "Accept: text/event-stream" in refusal.json()["error"]


def test_a_failing_item_ends_only_its_own_stream(server):
    before = server.metric("requests_total", code="model_failed")
    *events, last = all_events(server, ["a fail b", "c d e"])
    [good, failure] = [event for event in events if event["index"] == 0]
    assert (good, failure["code"], last) == (piece("a "), "model_failed", "[DONE]")
    assert [event["piece"] for event in events if event["index"] == 1] == ["c ", "d ", "e "]
    wait_for(lambda: server.metric("requests_total", code="model_failed") > before, "the count")


def test_many_callers_each_get_their_own_pieces(server):
    def words(caller):
        return [f"{caller}-{each}" for each in range(40)]

    got = at_once(lambda caller: all_events(server, " ".join(words(caller))), range(48))
    assert got == [[*(piece(f"{word} ") for word in words(n)), "[DONE]"] for n in range(48)]


def test_a_caller_who_leaves_frees_the_model(server, tmp_path):
    with server.stream(f"mark:{tmp_path}/mark endless") as (_, events):
        next(events)
    wait_for((tmp_path / "mark").exists, "the stream to be released", seconds=10)


def test_a_slow_reader_is_bounded_and_holds_up_nobody(server, tmp_path):
    script = f"mark:{tmp_path}/mark flood".encode()
    head = f"Content-Length: {len(script)}\r\nAccept: text/event-stream"
    with sending(server, script, head=head) as connection:
        assert b" 200 " in connection.recv(100)
        assert server.predict(["a " * 10_000]) == ["a " * 10_000]  # The two take turns.
    wait_for((tmp_path / "mark").exists, "the stream to be released")
    assert int((tmp_path / "mark").read_text()) < 3000


def test_a_reader_who_catches_up_misses_nothing(server):
    with server.stream("flood") as (_, events):
        server.predict(["a " * 5000])
        counts = [int(event["piece"]) for event in itertools.islice(events, 4000)]
    assert counts == list(range(4000))


def test_after_a_crash_only_items_that_sent_nothing_run_again(server, tmp_path):
    body = ["a endless", f"await:{tmp_path}/crashed b", f"c crash-once:{tmp_path}/crashed d"]
    *events, last = all_events(server, body)
    by_item = [[event for event in events if event["index"] == index] for index in range(3)]
    assert (by_item[0][-1]["code"], by_item[0].count(piece("a "))) == ("worker_died", 1)
    assert by_item[1] == [piece("b ", 1)]
    assert [event.get("piece", event.get("code")) for event in by_item[2]] == ["c ", "worker_died"]
    assert last == "[DONE]"


def test_an_input_that_keeps_crashing_in_mid_stream_is_refused(server):
    for _ in range(2):
        assert all_events(server, "a crash")[1]["code"] == "worker_died"
    with server.stream("a crash") as (response, events):
        assert (response.status_code, "was not run" in next(events)["error"]) == (500, True)


def test_one_request_cannot_keep_crashing_workers(server):
    before = server.metric("restarts_total")
    items = [f"{number} crash" for number in range(200)]
    *_, failure, _ = all_events(server, items)
    assert "Too many of this request's items" in failure["error"]
    assert server.metric("restarts_total") - before <= 4


def test_a_long_stream_does_not_make_short_ones_look_like_overload():
    with serve(HANDLER, "--set", "timeout=10", "--set", "workers=1") as server:
        server.predict(["sleep:1.5"])
        with ExitStack() as stack:
            opened = [stack.enter_context(server.stream("endless")) for _ in range(16)]
            assert {response.status_code for response, _ in opened} == {200}


def test_a_hang_is_caught(server):
    first, failure, last = all_events(server, "a hang")
    assert (first, failure["code"], last) == (piece("a "), "deadline_exceeded", "[DONE]")
    assert server.predict(["b"]) == ["b "]


def test_sigterm_drains_streams_and_the_deadline_ends_them(tmp_path):
    with (
        serve(HANDLER, "--set", "timeout=4") as server,
        server.stream("endless") as (_, endless),
        server.stream(f"a await:{tmp_path}/go b") as (_, events),
    ):
        assert next(events) == piece("a ")
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "Stopping" in server.log, "the server to begin stopping")
        (tmp_path / "go").touch()
        assert list(events) == [piece("b "), "[DONE]"]
        *_, failure, last = endless
        assert (failure["code"], last) == ("deadline_exceeded", "[DONE]")
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
