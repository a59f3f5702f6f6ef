"""Classic handlers that send pieces, and continuous batching, on TorchServe and on surehand."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from classic.stores import TIMEOUT, wait_for_workers
from classic.test_differences import waiting
from support.servers import at_once, wait_for

pytestmark = pytest.mark.slow

END, CUT = "the end", "cut off"
_HEADERS = ("content-type", "x-own", "ts_stream_next", "transfer-encoding", "cache-control")


class Caller:
    """Reads a response chunk by chunk, so that a test sees where each piece ends."""

    def __init__(self, server, model, order):
        host, port = server.url.removeprefix("http://").split(":")
        self._socket = socket.create_connection((host, int(port)), timeout=60)
        self._file = self._socket.makefile("rb")
        self.status = self.headers = None
        body = json.dumps(order).encode()
        head = f"POST /predictions/{model} HTTP/1.1\r\nHost: model\r\nContent-Length: {len(body)}"
        self._socket.sendall(f"{head}\r\nContent-Type: application/json\r\n\r\n".encode() + body)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self._socket.close()

    def read_head(self):
        if not self.status:
            self.status = int(self._file.readline().split()[1])
            lines = iter(lambda: self._file.readline().decode().strip(), "")
            self.headers = {k.lower(): v for k, v in (each.split(": ", 1) for each in lines)}

    def piece(self):
        self.read_head()
        with suppress(ConnectionResetError):
            if line := self._file.readline():
                return self._file.read(int(line, 16) + 2)[:-2] or END
        return CUT

    def rest(self):
        self.read_head()
        if "content-length" in self.headers:
            return [self._file.read(int(self.headers["content-length"])), END]
        pieces = [self.piece()]
        while pieces[-1] not in (END, CUT):
            pieces.append(self.piece())
        return pieces

    def whole(self):
        pieces = self.rest()
        names = _HEADERS if self.status < 400 else ("content-type",)
        return self.status, {name: self.headers.get(name) for name in names}, pieces


def ask(server, model, order):
    with Caller(server, model, order) as caller:
        return caller.whole()


def on_both_alike(pair, function):
    """Call it with each server and its name, and return the result that both give."""
    for server in pair:
        wait_for_workers(server)
    theirs, ours = at_once(lambda name: function(getattr(pair, name), name), pair._fields)
    assert ours == theirs
    return ours


def restarts(server, model):
    return server.metric("restarts_total", model=model)


def reached(gate):
    wait_for(gate.with_suffix(".reached").exists, "the handler to reach the gate", 30)


@contextmanager
def in_one_batch(server, model, orders, gate):
    """The callers, whose requests have waited in order for the worker."""
    with ExitStack() as stack:
        held = stack.enter_context(Caller(server, model, {"last": {"hold": str(gate)}}))
        stack.callback(gate.touch)
        reached(gate)
        callers = []
        for order in orders:
            callers.append(stack.enter_context(Caller(server, model, order)))
            wait_for(lambda: waiting(server, model) == len(callers), "it to be queued", 20)
        gate.touch()
        held.rest()
        yield callers


TEXT = {"content-type": "text/plain"}
STREAMS = {
    "text": ({"pieces": ["a", "é"], "last": "c"}, 200, [b"a", "é".encode(), b"c", END]),
    "json": ({"pieces": [{"piece": {"a": 1}}], "last": 2}, 200, [b'{\n  "a": 1\n}', b"2", END]),
    "empty pieces": ({"pieces": ["", "a", "", "b"], "last": ""}, 200, [b"a", b"b", END]),
    "the first piece's head": (
        {"pieces": [{"status": 201, "headers": TEXT}, {"status": 202, "headers": {"x-own": "2"}}]},
        201,
        [END],
    ),
    "an error after a piece": ({"pieces": ["a", {"raise": 1}]}, 200, [b"a", CUT]),
    "an error at the end": ({"pieces": ["a"], "last": {"raise": 1}}, 200, [b"a", CUT]),
    "a refusal after a piece": ({"pieces": ["a", {"refuse": 422}]}, 200, [b"a", CUT]),
    "a last piece that is no JSON": ({"pieces": ["a"], "last": {"set": 1}}, 200, [b"a", CUT]),
    "an error before a piece": ({"pieces": [{"raise": 1}]}, 503, None),
    "a refusal before a piece": ({"pieces": [{"refuse": 422}]}, 422, None),
    "no piece": ({"last": "whole", "plain": True}, 200, [b"whole", END]),
    "a crash after a piece": ({"pieces": ["a", {"sleep": 0.3, "exit": 1}]}, 200, [b"a", CUT]),
}


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize("model", ["streamer", "stepping"])
def test_a_stream_has_the_same_status_headers_and_pieces(pair, model, name):
    order, status, pieces = STREAMS[name]
    before = restarts(pair.surehand, model)
    answer = on_both_alike(pair, lambda server, _: ask(server, model, order))
    assert restarts(pair.surehand, model) - before == ("crash" in name)
    assert (answer[0], answer[2]) == (status, pieces or answer[2])


@pytest.mark.parametrize("model", ["streamer", "stepping"])
def test_a_piece_arrives_before_the_next_is_made(pair, model, tmp_path):
    def run(server, name):
        order = {"pieces": ["a", {"hold": str(tmp_path / name), "piece": "b"}], "last": "c"}
        with Caller(server, model, order) as caller:
            first = caller.piece()
            (tmp_path / name).touch()
            return [first, *caller.rest()]

    assert on_both_alike(pair, run) == [b"a", b"b", b"c", END]


def test_each_request_of_a_batch_gets_its_own_pieces(pair, tmp_path):
    orders = [{"pieces": ["a", "b"], "last": "c"}, {"last": "whole"}, {"pieces": ["x"], "last": 1}]

    def run(server, name):
        with in_one_batch(server, "streamer", orders, tmp_path / name) as callers:
            return [caller.whole() for caller in callers]

    answers = on_both_alike(pair, run)
    assert {headers["x-own"] for _, headers, _ in answers} == {"one of 3"}
    assert [each[2][:-1] for each in answers] == [[b"a", b"b", b"c"], [b"whole"], [b"x", b"1"]]


@pytest.mark.parametrize("fault", ["raise", "exit"])
def test_after_a_fault_only_the_requests_that_sent_nothing_run_again(pair, tmp_path, fault):
    notes = tmp_path / "notes"
    orders = [
        {"pieces": [{"note": str(notes), "piece": "a"}, "b"]},
        {"pieces": ["x", {fault: 1}]},
        {"last": "whole"},
    ]
    wait_for_workers(pair.surehand)
    with in_one_batch(pair.surehand, "streamer", orders, tmp_path / "gate") as callers:
        assert [each.rest() for each in callers] == [[b"a", CUT], [b"x", CUT], [b"whole", END]]
    assert notes.read_text() == "ran\n"


def test_callers_join_and_leave_between_steps(pair, tmp_path):
    def run(server, name):
        gates = [tmp_path / f"{name}-{number}" for number in range(2)]
        order = {"pieces": [{"hold": str(gates[0])}, "", "", {"hold": str(gates[1])}], "show": 1}
        with Caller(server, "stepping", order) as first:
            reached(gates[0])
            with Caller(server, "stepping", {"pieces": [""], "show": 1}) as second:
                wait_for(lambda: waiting(server, "stepping") == 1, "it to be queued", 20)
                gates[0].touch()
                joined = second.whole()  # It ends while the first is still open.
            gates[1].touch()
            return first.rest(), joined[2]

    first, second = on_both_alike(pair, run)
    assert second == [b"row 1 of 2, ['body'], model", b"row 1 of 2, [], model", END]
    assert [each[:10] for each in first[:-1]] == [b"row 0 of %d" % n for n in (1, 2, 2, 1, 1)]


def test_a_caller_who_disconnects_leaves_the_continuous_batch(pair):
    endless = {"pieces": [{"sleep": 0.01}], "endless": True, "show": 1}

    def run(server, _):
        with Caller(server, "stepping", endless) as staying:
            staying.piece()
            with Caller(server, "stepping", endless) as leaving:
                joined = leaving.piece()
            for size in (b"of 2", b"of 1"):
                assert any(size in staying.piece() for _ in range(1000))
            return joined

    assert on_both_alike(pair, run) == b"row 1 of 2, ['body'], model"
    idle(pair.surehand, "stepping")


def idle(server, model):
    wait_for_workers(server)
    wait_for(lambda: not server.metric("queue_items", model=model), "the requests to end", 20)


def test_a_request_starts_afresh_if_another_fails_its_first_step(pair, tmp_path):
    """On TorchServe, all three fail."""
    good = {"pieces": ["a", "b"], "last": "c"}
    orders = [good, {"pieces": [{"raise": 1}]}, good]
    with in_one_batch(pair.surehand, "stepping", orders, tmp_path / "gate") as (first, bad, last):
        assert first.rest() == last.rest() == [b"a", b"b", b"c", END]
        assert bad.whole()[0] == 503


@pytest.mark.parametrize("model", ["streamer", "stepping"])
@pytest.mark.parametrize("failure", [{"status": 500}, {"refuse": 200}, {"code": 503}])
def test_no_failure_after_a_piece_looks_like_the_end(pair, model, failure):
    assert ask(pair.surehand, model, {"pieces": ["a"], "last": failure})[2] == [b"a", CUT]


@pytest.mark.parametrize(("step", "status"), [({"code": 429}, 429), ({"set": 1}, 503)])
def test_a_first_piece_that_is_an_error_is_the_response(pair, step, status):
    assert ask(pair.surehand, "streamer", {"pieces": [step, "a"]})[0] == status


def test_the_watchdog_times_each_piece_and_not_the_whole_stream(pair):
    slow = [{"sleep": TIMEOUT / 2.5, "piece": "a"}] * 3
    order = {"pieces": [*slow, {"sleep": 600}]}
    with ThreadPoolExecutor() as pool:
        stepped = pool.submit(ask, pair.surehand, "stepping", order)
        answer = on_both_alike(pair, lambda server, _: ask(server, "streamer", order))
    assert answer[2] == stepped.result()[2] == [b"a", b"a", b"a", CUT]


@pytest.mark.parametrize("model", ["streamer", "stepping"])
def test_a_caller_who_does_not_read_holds_up_no_other(pair, model, tmp_path):
    server, pieces = pair.surehand, [{"size": 1 << 20}] * 20
    orders = [{"pieces": pieces, "last": "z"}, {"pieces": ["a"] * 25}]
    with in_one_batch(server, model, orders, tmp_path / "gate") as (slow, quick):
        assert quick.rest() == [b"a"] * 25 + [END]
        assert slow.rest() == [b"x" * (1 << 20)] * 20 + [b"z", END]


def test_a_caller_who_is_too_far_behind_is_cut_off(pair):
    server = pair.surehand
    with Caller(server, "streamer", {"pieces": [{"size": 1 << 22}], "endless": True}) as caller:
        caller.read_head()
        assert ask(server, "streamer", {"last": "next"})[2] == [b"next", END]
        wait_for(lambda: server.metric("requests_total", code="slow_reader"), "the request to end")
        assert caller.rest()[-1] == CUT
    assert server.metric("queue_bytes", model="streamer") == 0


@pytest.mark.parametrize("thread", [False, True])
def test_a_handler_runs_to_its_end_when_its_caller_has_left(pair, tmp_path, thread):
    """Otherwise it could leave that caller's pieces in a queue of its own, for the next caller."""
    server, gate, notes = pair.surehand, tmp_path / "gate", tmp_path / "notes"
    steps = ["a", {"hold": str(gate)}, "b", "c", {"note": str(notes)}]
    with Caller(server, "streamer", {"pieces": steps, "thread": thread}) as caller:
        assert caller.piece() == b"a"
    idle(server, "streamer")
    gate.touch()
    order = {"pieces": ["a"], "last": "b", "thread": True}
    assert on_both_alike(pair, lambda each, _: ask(each, "streamer", order))[2] == [b"a", b"b", END]
    assert notes.exists()


def test_the_watchdog_ends_an_endless_stream_that_nobody_waits_for(pair):
    server = pair.surehand
    before = restarts(server, "streamer")
    order = {"pieces": [{"sleep": 0.01, "piece": "a"}], "endless": True}
    with Caller(server, "streamer", order) as caller:
        assert caller.piece() == b"a"
    wait_for(lambda: restarts(server, "streamer") > before, "a new worker", 30)
    assert ask(server, "streamer", {"last": "next"})[2] == [b"next", END]


def test_a_model_is_described_as_continuous(pair):
    def described(server, _):
        response = server.http.get(f"{server.management_url}/models/stepping")
        return response.json()[0]["continuousBatching"]

    assert on_both_alike(pair, described) is True
