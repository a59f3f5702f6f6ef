"""Where surehand means to differ from TorchServe. Each test shows both sides, where it can."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from classic.answers import comparable, send
from classic.calls import ECHO, FORM, MULTIPART, Call, as_json, get, parts
from classic.stores import BATCH, MAX_BYTES, QUEUE, wait_for_workers
from support.servers import at_once, wait_for

pytestmark = pytest.mark.slow

BATCHER = "/predictions/batcher"
MOODY = "/predictions/moody"


def queue_status(server, model="batcher"):
    return json.loads(send(server, reading(f"/models/{model}")).body)[0]["jobQueueStatus"]


def reading(path):
    return get(path, management=True)


def waiting(server, model):
    """How many requests wait behind the one in the worker."""
    if server.management_url == server.url:
        return server.metric("queue_items", model=model) - 1
    return queue_status(server, model)["pendingRequests"]


@contextmanager
def queued(server, orders, gate, model="batcher"):
    """The orders wait, in order, behind a request that holds the worker until the block ends."""
    wait_for_workers(server)
    path, answers = f"/predictions/{model}", []
    with ThreadPoolExecutor(len(orders) + 1) as pool:
        held = pool.submit(send, server, as_json(path, {"hold": str(gate)}))
        try:
            server.wait_for(gate.with_suffix(".reached").exists, "the worker to be held")
            for order in orders:
                answers.append(pool.submit(send, server, as_json(path, order)))
                wait_for(lambda: waiting(server, model) == len(answers), "it to be queued", 20)
            yield answers
        finally:
            gate.touch()
    assert held.result().status == 200


def together(server, orders, gate, model="batcher"):
    with queued(server, orders, gate, model) as answers:
        pass
    return [answer.result() for answer in answers]


def on_each(pair, function):
    """Calls it with each server's name and the server, at once."""
    return at_once(lambda name: function(name, getattr(pair, name)), pair._fields)


def test_waiting_requests_share_batches_of_the_archives_size(pair, tmp_path):
    """This much is the same on both, and the tests below rest on it."""
    orders = [{"answer": number, "show": "batch_size"} for number in range(QUEUE)]
    orders[1].update(status=[400, "Bad"], type="text/csv")
    for name, server in pair._asdict().items():
        answers = together(server, orders, tmp_path / name)
        assert [json.loads(answer.body) for answer in answers] == [
            {"answer": number, "batch_size": BATCH} for number in range(QUEUE)
        ]
        kinds = [(answer.status, answer.headers["content-type"]) for answer in answers]
        assert kinds == [(200, None), (400, "text/csv"), *[(200, None)] * (QUEUE - 2)]


def test_the_queue_is_reported_without_the_request_in_the_worker(pair, tmp_path):
    for name, server in pair._asdict().items():
        with queued(server, [{}] * 4, tmp_path / name):
            status = queue_status(server)
        assert status == {"remainingCapacity": QUEUE - 4, "pendingRequests": 4}, name


@pytest.mark.parametrize(
    ("poison", "status", "model", "mates"),
    [
        pytest.param({"raise": "value"}, 503, "batcher", 3, id="raises"),
        pytest.param({"refuse": ["Not this one", 422]}, 422, "batcher", 3, id="refuses"),
        pytest.param({"make": "set"}, 503, "batcher", 3, id="unencodable"),
        pytest.param({"die": "segfault"}, 500, "batcher", 3, id="crashes"),
        pytest.param({"die": "hang"}, 500, "impatient", 1, id="hangs"),
    ],
)
def test_a_bad_request_fails_alone(pair, tmp_path, poison, status, model, mates):
    def run(name, server):
        notes = tmp_path / f"{name}.notes"
        orders = [{"answer": f"mate {number}"} for number in range(mates)]
        orders.insert(1, {**poison, "note": str(notes)})
        answers = together(server, orders, tmp_path / name, model)
        assert int(notes.read_text().split()[0]) == len(orders), "they were not one batch"
        return [(answer.status, answer.body) for answer in answers]

    theirs, ours = on_each(pair, run)
    assert [each for each, _ in theirs] == [status] * (mates + 1)
    assert ours.pop(1) == theirs[1]
    assert ours == [(200, f"mate {number}".encode()) for number in range(mates)]


def test_a_request_that_has_crashed_workers_is_refused_though_its_headers_are_new(pair, tmp_path):
    (_, ours), notes = pair, tmp_path / "notes"
    order = {"die": "segfault", "note": str(notes)}
    for number in range(3):
        assert ours.post(MOODY, json=order, headers={"traceparent": str(number)}).status_code == 500
    assert len(notes.read_text().splitlines()) == 2


def test_a_run_of_failures_repeats_no_request(pair, tmp_path):
    (_, ours), notes = pair, tmp_path / "notes"
    orders = [{"note": str(notes)}, *[{"raise": "value"}] * 3, {}]
    statuses = [ours.post(MOODY, json=order).status_code for order in orders]
    assert (statuses, len(notes.read_text().splitlines())) == ([200, 503, 503, 503, 200], 1)


def test_a_full_queue_answers_at_once_and_says_when_to_try_again(pair, tmp_path):
    # surehand counts a whole batch for each worker, however few requests the worker holds.
    room = {"torchserve": QUEUE, "surehand": QUEUE + BATCH - 1}

    def run(name, server):
        with queued(server, [{}] * room[name], tmp_path / name) as answers:
            refusal = send(server, as_json(BATCHER, {}))
            assert not any(answer.done() for answer in answers)
        assert {answer.result().status for answer in answers} == {200}
        return refusal

    theirs, ours = on_each(pair, run)
    assert (theirs.status, ours.status) == (503, 503)
    assert json.loads(ours.body)["type"] == json.loads(theirs.body)["type"]
    assert "retry-after" not in theirs.headers
    assert int(ours.headers["retry-after"]) >= 1


NAMELESS_PART = parts(b"--cut\r\nContent-Disposition: form-data\r\n\r\n1\r\n")
MANY_FIELDS = "&".join(f"f{number}=1" for number in range(1001)).encode()


@pytest.mark.parametrize(
    ("call", "theirs", "ours"),
    [
        pytest.param(as_json(MOODY, {"size": MAX_BYTES + 1}), 500, 200, id="oversized answer"),
        pytest.param(as_json(MOODY, {"die": "exit"}), 500, 503, id="sys.exit"),
        pytest.param(Call("/invocations", b"model_name=echo", FORM), 200, 400, id="name in a form"),
        pytest.param(Call(ECHO, NAMELESS_PART, MULTIPART), 500, 400, id="part without a name"),
        pytest.param(Call(ECHO, MANY_FIELDS, FORM), 200, 413, id="1,001 fields"),
    ],
)
def test_another_status(pair, call, theirs, ours):
    assert on_each(pair, lambda _, server: send(server, call).status) == [theirs, ours]


def test_a_status_has_its_standard_phrase(pair):
    call = as_json(MOODY, {"status": [400, "Not like that"]})
    assert [send(server, call).phrase for server in pair] == ["Not like that", "Bad Request"]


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


def test_there_is_no_jvm(pair):
    def programs(server):
        return {process.name() for process in server.descendants()}

    assert "java" in programs(pair.torchserve)
    assert programs(pair.surehand)
    assert "java" not in programs(pair.surehand)
