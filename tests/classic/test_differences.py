"""Where surehand means to differ from TorchServe. Each test shows both sides, where it can."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from classic.answers import comparable, send
from classic.calls import Call, as_json, get
from classic.stores import QUEUE, wait_for_workers
from support.servers import at_once, wait_for

pytestmark = pytest.mark.slow

BATCHER = "/predictions/batcher"


def description(server):
    return json.loads(send(server, get("/models/batcher", management=True)).body)[0]


@contextmanager
def queued(server, orders, gate):
    """The orders wait, in order, behind a request that holds the worker until the block ends."""
    wait_for_workers(server)
    with ThreadPoolExecutor(len(orders) + 1) as pool:
        held = pool.submit(send, server, as_json(BATCHER, {"hold": str(gate)}))
        try:
            server.wait_for(gate.with_suffix(".reached").exists, "the worker to be held")
            answers = []
            for order in orders:
                answers.append(pool.submit(send, server, as_json(BATCHER, order)))
                wait_for(
                    lambda: (
                        description(server)["jobQueueStatus"]["pendingRequests"] == len(answers)
                    ),
                    "the request to be queued",
                    seconds=10,
                )
            yield answers
        finally:
            gate.touch()
    assert held.result().status == 200


def together(server, orders, gate):
    with queued(server, orders, gate) as answers:
        pass
    return [answer.result() for answer in answers]


def test_waiting_requests_share_batches_of_the_archives_size(pair, tmp_path):
    """This much is the same on both, and the tests below rest on it."""
    orders = [{"answer": number, "show": "batch_size"} for number in range(QUEUE)]
    orders[1].update(status=[400, "Bad"], type="text/csv")
    for name, server in pair._asdict().items():
        answers = together(server, orders, tmp_path / name)
        assert [json.loads(answer.body) for answer in answers] == [
            {"answer": number, "batch_size": 4} for number in range(QUEUE)
        ]
        kinds = [(answer.status, answer.headers["content-type"]) for answer in answers]
        assert kinds == [(200, None), (400, "text/csv"), *[(200, None)] * (QUEUE - 2)]


@pytest.mark.parametrize(
    ("poison", "status"),
    [
        ({"raise": "value"}, 503),
        ({"refuse": ["Not this one", 422]}, 422),
        ({"make": "set"}, 503),
        ({"die": "segfault"}, 500),
        ({"die": "hang"}, 500),
    ],
    ids=["raises", "refuses", "unencodable", "crashes", "hangs"],
)
def test_a_bad_request_fails_alone(pair, tmp_path, poison, status):
    orders = [{"answer": "first"}, poison, {"answer": "third"}, {"answer": "fourth"}]
    theirs, ours = at_once(
        lambda name: together(getattr(pair, name), orders, tmp_path / name), pair._fields
    )
    assert [answer.status for answer in theirs] == [status] * 4
    assert [(answer.status, answer.body) for answer in ours] == [
        (200, b"first"),
        (status, theirs[1].body),
        (200, b"third"),
        (200, b"fourth"),
    ]


def test_a_full_queue_answers_at_once_and_says_when_to_try_again(pair, tmp_path):
    refusals = {}
    for name, server in pair._asdict().items():
        with queued(server, [{}] * QUEUE, tmp_path / name) as answers:
            refusals[name] = send(server, as_json(BATCHER, {}))
            assert not any(answer.done() for answer in answers)
        assert [answer.result().status for answer in answers] == [200] * QUEUE
    assert [refusal.status for refusal in refusals.values()] == [503, 503]
    assert "retry-after" not in refusals["torchserve"].headers
    assert int(refusals["surehand"].headers["retry-after"]) >= 1


def test_initialize_runs_once_however_often_the_handler_calls_it(pair):
    call = as_json(BATCHER, {"initialize": True, "show": "loads"})
    assert json.loads(send(pair.torchserve, call).body)["loads"] == 2
    assert json.loads(send(pair.surehand, call).body)["loads"] == 1


def test_a_child_that_the_handler_forks_can_use_torch(pair):
    def forked(server, patience):
        call = as_json("/predictions/eager", [1, 2, 3], headers=(("X-Fork", str(patience)),))
        return send(server, call).body

    assert forked(pair.torchserve, 1.5) == b"the child hung"
    assert forked(pair.surehand, 30) == b"2000000.0"


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/models?url=unlisted.mar&initial_workers=1"),
        ("PUT", "/models/greeter?min_worker=2"),
        ("PUT", "/models/greeter/2.0/set-default"),
        ("DELETE", "/models/greeter/2.0"),
    ],
)
def test_the_models_routes_change_nothing(pair, method, path):
    def state():
        paths = ("/models", "/models/greeter", "/models/greeter/all")
        return [comparable(call, send(pair.surehand, call)) for call in map(reading, paths)]

    before = state()
    answer = send(pair.surehand, Call(path, method=method, management=True))
    assert (answer.status, json.loads(answer.body)["type"]) == (405, "MethodNotAllowedException")
    assert state() == before


def reading(path):
    return get(path, management=True)


def test_there_is_no_jvm(pair):
    def programs(server):
        return {process.name() for process in server.descendants()}

    assert "java" in programs(pair.torchserve)
    assert programs(pair.surehand)
    assert "java" not in programs(pair.surehand)
