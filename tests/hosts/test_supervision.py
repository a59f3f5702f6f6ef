"""How the built-in server recovers from workers that crash or hang."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from support.probes import loads_in, marks, probe
from support.projects import write_tree
from support.servers import at_once, is_running, sending, wait_for

LIVE, READY = "/v2/health/live", "/v2/health/ready"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("supervised")
    options = [f"--set=handler.{name}={folder / name}" for name in ("gate", "sabotage")]
    (folder / "gate").touch()
    with probe(folder, "--set", "chunk_timeout=1.5", *options) as server:
        yield server


@pytest.fixture
def server(shared):
    """The shared server, after an answer, which resets its restart delay."""
    shared.predict([0])
    return shared


def worker_of(server):
    return server.predict([0], tell=True)[0]["pid"]


@contextmanager
def between_workers(server):
    """Holds back the next worker, so that the requests sent meanwhile all share its first chunk."""
    (server.folder / "gate").unlink()
    os.kill(worker_of(server), signal.SIGKILL)
    server.wait_for(lambda: server.get(READY).status_code == 503, "the front end to notice")
    yield
    (server.folder / "gate").touch()


@pytest.mark.parametrize(
    ("poison", "status", "cause", "exits", "logged"),
    [
        ("die", 500, "crash", 3, "exited with code 7"),
        ("die early", 500, "crash", 2, "exited with code 7"),
        ("segfault", 500, "crash", 3, "in string_at"),
        ("hang", 504, "hang", 2, "in wait_for_ever"),
        ("break cuda", 500, "cuda", 3, "device-side assert"),
    ],
)
def test_the_item_that_ends_workers_is_found_and_fails_alone(
    server, poison, status, cause, exits, logged
):
    requests = [[n] for n in range(12)] + [[0, 1, poison, 3]]
    restarts, log_length = server.metric("restarts_total", cause=cause), len(server.log)
    with ThreadPoolExecutor(len(requests)) as threads:
        with between_workers(server):
            calls = [threads.submit(server.v1, items) for items in requests]
            server.wait_for(lambda: server.metric("queue_items") == 16, "every request")
            assert server.get(LIVE).is_success
        *others, failed = [call.result() for call in calls]
    assert [each.json() for each in others] == [{"predictions": [n]} for n in range(12)]
    assert failed.status_code == status
    assert failed.json()["error"].startswith("instances[2]: the worker ")
    assert server.metric("restarts_total", cause=cause) == restarts + exits
    assert logged in server.log[log_length:]
    assert f"instances[2] of request {failed.headers['x-request-id']}" in server.log


def test_a_long_request_outlives_any_number_of_kills_and_keeps_its_answers(server):
    items = list(range(300))
    with ThreadPoolExecutor() as threads:
        call = threads.submit(server.predict, items, pause=0.03, tell=True, mark="long")
        for _ in range(4):
            goal = sum(marks(server, "long")) + 50
            server.wait_for(lambda goal=goal: sum(marks(server, "long")) > goal, "some progress")
            os.kill(loads_in(server.folder)[-1], signal.SIGKILL)
        answers = call.result()
    assert [answer["item"] for answer in answers] == items
    assert len({answer["pid"] for answer in answers}) > 2


def test_a_chunk_that_gets_its_worker_killed_for_its_size_runs_in_smaller_ones(server):
    backoffs = server.metric("memory_backoffs_total")
    assert server.predict(["greedy"] * 64) == ["greedy"] * 64
    assert 1 <= server.metric("memory_backoffs_total") - backoffs <= 3


def test_a_workers_children_end_with_it(server):
    child = psutil.Process(server.predict(["child"])[0])
    os.kill(worker_of(server), signal.SIGKILL)
    wait_for(lambda: not child.is_running(), "the child to be ended and reaped", 20)


def test_a_process_that_the_handler_abandons_is_reaped(server):
    orphan = int(server.predict(["orphan"])[0])
    wait_for(lambda: not psutil.pid_exists(orphan), "the zombie to go", 10)


@pytest.mark.slow
def test_a_reload_that_hangs_says_where_and_is_given_up(tmp_path):
    gate = write_tree(tmp_path, {"gate": ""}) / "gate"
    with probe(
        tmp_path, "--timeout=6", "--set=chunk_timeout=1", f"--set=handler.gate={gate}"
    ) as server:
        gate.unlink()
        os.kill(worker_of(server), signal.SIGKILL)
        wait_for(lambda: "The load had not ended" in server.log, "the load to be ended", 90)
        assert re.search(r"Still loading after \d+ s, at:(.|\n)*probe.py.*in load", server.log)
        gate.touch()
        server.wait_for(lambda: server.get(READY).is_success, "a load that ends")


def test_new_requests_go_past_a_worker_that_has_hung(tmp_path):
    with probe(tmp_path, "--workers", "2") as server:
        with sending(server, b'{"instances": ["hang"], "parameters": {"mark": "hung"}}'):
            server.wait_for(lambda: marks(server, "hung"), "the hang")
            for _ in range(20):  # One at a time, these go to the idle worker in any case.
                server.predict([0], pause=0.1)
            answers = at_once(lambda n: server.predict([n], pause=0.1), range(8))
        assert answers == [[n] for n in range(8)]
        assert server.metric("restarts_total") == 0
        line = r"code=caller_left items=1 queue_ms=\S+ model_ms=\d{4}"
        server.wait_for(lambda: re.search(line, server.log), "the time to be put down to the model")


def test_a_second_signal_stops_at_once_and_tells_the_callers(tmp_path):
    with probe(tmp_path) as server, ThreadPoolExecutor() as threads:
        call = threads.submit(server.v1, [0], pause=500, mark="slow")
        server.wait_for(lambda: marks(server, "slow"), "the request to begin")
        server.process.terminate()
        server.wait_for(lambda: "Stopping once" in server.log, "the first signal")
        server.process.terminate()
        assert (call.result().json()["code"], server.process.wait(30)) == ("not_ready", 0)
        assert "Traceback" not in server.log


def test_a_frozen_worker_is_replaced_and_loses_nothing(server):
    os.kill(worker_of(server), signal.SIGSTOP)
    assert at_once(server.predict, [[1], [2]]) == [[1], [2]]
    assert "did nothing for longer than chunk_timeout" in server.log


@pytest.mark.slow
def test_a_hang_is_ended_and_explained_when_the_handler_has_taken_over_the_alarm(server):
    log_length = len(server.log)
    assert server.v1(["hang unheard"]).status_code == 504
    assert "in wait_for_ever" in server.log[log_length:]


def test_liveness_fails_only_once_reloading_has_failed_again_and_again(server):
    failures = server.metric("loads_total", outcome="failed")
    pid = worker_of(server)
    (server.folder / "sabotage").touch()
    os.kill(pid, signal.SIGKILL)
    server.wait_for(lambda: server.metric("loads_total", outcome="failed") > failures, "a failure")
    assert (server.get(LIVE).status_code, server.get(READY).status_code) == (200, 503)
    held = server.v1([1])
    assert (held.status_code, server.get(LIVE).status_code) == (503, 503)
    assert "Probe.load failed: OSError. The server's log has more" in held.json()["error"]
    assert "Probe.load failed: OSError: the weights have gone" in server.log
    assert server.metric("loads_total", outcome="failed") == failures + 3
    (server.folder / "sabotage").unlink()
    server.wait_for(lambda: server.get(READY).is_success, "a load that works")
    assert server.get(LIVE).is_success


def test_a_bad_input_spares_the_other_worker_and_all_end_with_the_front_end(tmp_path):
    with probe(tmp_path, "--workers", "2") as server:
        answers = server.predict(list(range(200)), tell=True)
        assert [answer["item"] for answer in answers] == list(range(200))
        first = {answer["pid"] for answer in answers}
        assert first == set(loads_in(tmp_path))
        for poison in ("object", "die"):
            assert server.v1([*range(150), poison]).json()["error"].startswith("instances[150]: ")
        assert sum(map(psutil.pid_exists, first)) == 1
        server.predict(["child"])
        family = server.descendants()
        assert "sleep" in [each.name() for each in family]
        server.process.kill()
        wait_for(lambda: not any(map(is_running, family)), "its processes to end", 20)
