"""Loading, deadlines and worker exits, on the built-in server and on TorchServe."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.probes import loads_in, marks, probe
from support.servers import HOSTS, at_once, is_running


@pytest.fixture(scope="module", params=HOSTS)
def impatient(request, tmp_path_factory):
    flags = ["--workers", "2", "--timeout", "6", "--set", "chunk_timeout=2"]
    with probe(tmp_path_factory.mktemp("impatient"), *flags, host=request.param) as server:
        yield server


def pids_serving(server):
    return set(at_once(lambda n: server.predict([n], tell=True, pause=0.05)[0]["pid"], range(32)))


def await_two_workers(server):
    pids = set()
    server.wait_for(lambda: pids.update(pids_serving(server)) or len(pids) == 2, "both workers")
    return pids


def test_each_worker_loads_once_and_nothing_else_loads(impatient):
    assert sorted(loads_in(impatient.folder)) == sorted(await_two_workers(impatient))


def test_a_late_request_gets_a_504_and_the_workers_live(impatient):
    loads = loads_in(impatient.folder)
    response = impatient.v1([0] * 5000, pause=0.2)
    assert (response.status_code, response.json()["code"]) == (504, "deadline_exceeded")
    assert await_two_workers(impatient) <= set(loads)


@pytest.mark.parametrize(("word", "status"), [("die", 500), ("hang", 504)])
def test_a_worker_that_dies_or_hangs_is_replaced(impatient, word, status):
    loads = len(loads_in(impatient.folder))
    restarts = impatient.metric("restarts_total")
    refusals = impatient.metric("requests_total", code="invalid_input")
    for _ in range(4):  # TorchServe rotates its workers, so the one that dies has counted some.
        impatient.v1(["refuse"])
    response = impatient.v1([word])
    # TorchServe's front end answers for a dead worker by itself.
    assert response.status_code == (status if impatient.host == "kserve" else 500)
    if word == "hang":
        impatient.wait_for(lambda: "in wait_for_ever" in impatient.log, "the stack of the hang")
    impatient.wait_for(lambda: len(loads_in(impatient.folder)) > loads, "a new worker")
    await_two_workers(impatient)
    impatient.wait_for(lambda: impatient.metric("restarts_total") > restarts, "the metric")
    assert impatient.metric("requests_total", code="invalid_input") == refusals + 4


def test_chunk_timeout_limits_each_call_and_not_their_sum(impatient):
    assert impatient.predict(["dawdle"] * 10) == ["dawdle"] * 10


def test_sigterm_finishes_what_was_accepted(impatient):
    """This test must stay the last in the file, because it ends the server."""
    with ThreadPoolExecutor(6) as threads:
        # Unequal parameters, so that they queue up instead of sharing a chunk.
        accepted = [
            threads.submit(impatient.predict, [n], pause=0.4 + n / 1000, mark="busy")
            for n in range(6)
        ]
        impatient.wait_for(lambda: len(marks(impatient, "busy")) >= 3, "the work to be under way")
        family = impatient.descendants()
        assert set(loads_in(impatient.folder)) & {each.pid for each in family}
        impatient.process.terminate()
        assert [each.result() for each in accepted] == [[n] for n in range(6)]
    assert impatient.process.wait(60) == 0
    assert not any(map(is_running, family))
