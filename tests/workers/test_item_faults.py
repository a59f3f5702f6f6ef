"""Crashes and hangs, by item and inside async hooks, on real worker processes."""

import asyncio

import pytest

from support.pools import outcome, run_pool
from support.projects import write_tree
from surehand.core.errors import RequestError
from surehand.core.telemetry import RequestStats

HANDLER = """
import asyncio, os, time
from pathlib import Path
from surehand import Handler, Request

async def crash():
    os._exit(9)

class Lookups(Handler):
    max_batch_size = 4

    async def preprocess(self, item, request: Request):
        if item == "task":
            await asyncio.gather(crash())
        for _ in range(20 if item == "busy" else 0):
            time.sleep(0.02)
            await asyncio.sleep(0)
        if item == "slow":
            await asyncio.sleep(0.5)
        if request.headers.get("x-tenant") == "bad" or str(item).endswith("fatal"):
            os._exit(9)
        await asyncio.sleep(0.05 if str(item).endswith("late") else 0)
        if item == "crash late":
            os._exit(9)
        if item == "block":
            time.sleep(3600)
        if item == "outage":
            raise ConnectionError
        if item == "hang":
            Path("hanging").touch()
            try:
                await asyncio.Event().wait()
            finally:
                Path("cancelled").touch()
        return item

    def predict(self, items):
        if "die" in items or "die late" in items:
            os._exit(9)
        if "spin late" in items:
            time.sleep(0.03)
            sum(range(10**15))  # It holds the GIL.
        if "raise" in items or getattr(self, "is_broken", False):
            raise RuntimeError
        self.is_broken = "break" in items
        return items
"""


@pytest.fixture
def run(tmp_path):
    write_tree(tmp_path, {"lookups.py": HANDLER})
    return lambda function, **settings: run_pool(tmp_path / "lookups.py", function, **settings)


async def until_exists(path):
    while not path.exists():
        await asyncio.sleep(0.01)


def codes(answers):
    return [getattr(each, "code", each) for each in answers]


def test_an_item_that_crashes_the_worker_fails_alone_and_is_then_refused(run):
    async def twice(pool):
        items = [0, 1, "die", 3, "raise", 5]
        return [await pool.submit(items, fails_items=True) for _ in range(2)]

    (first, second), _ = run(twice)
    assert codes(first) == codes(second) == [0, 1, "worker_died", 3, "model_failed", 5]
    assert "instances[2]: the same input crashed the model" in str(second[2])


@pytest.mark.parametrize("item", ["crash late", "die late"])
def test_a_crash_is_traced_to_its_item_although_other_requests_overtake_it(run, item):
    async def amid_traffic(pool):
        bad, answers = asyncio.ensure_future(outcome(pool, [item])), []
        while not bad.done():
            answers.append(await pool.submit([len(answers)]))
        return bad.result(), answers

    (error, answers), restarts = run(amid_traffic)
    assert error.code == "worker_died"
    assert answers == [[n] for n in range(len(answers))]
    assert restarts.total() <= 5


def test_a_hung_lookup_outlasts_chunk_timeout_and_costs_no_worker(run, tmp_path):
    async def hang(pool):
        hung = asyncio.ensure_future(outcome(pool, ["hang"]))
        await until_exists(tmp_path / "hanging")
        assert await pool.submit(["other"]) == ["other"]
        error = await hung
        await until_exists(tmp_path / "cancelled")
        return error

    error, restarts = run(hang, timeout=4.5, chunk_timeout=0.5)  # A stall is seen after 3.5 s.
    assert (error.status, restarts) == (504, {})


def test_a_lookup_is_cancelled_when_its_caller_leaves(run, tmp_path):
    async def leave(pool):
        hung = asyncio.ensure_future(pool.submit(["hang"]))
        await until_exists(tmp_path / "hanging")
        hung.cancel()
        await asyncio.wait_for(until_exists(tmp_path / "cancelled"), 30)
        return await pool.submit(["next"])

    assert run(leave, max_concurrency=1) == (["next"], {})


def test_a_hook_that_blocks_the_event_loop_is_a_hang(run):
    async def block(pool):
        return await pool.submit(["a late", "block"], fails_items=True)

    answers, restarts = run(block, chunk_timeout=1)
    assert (codes(answers), restarts) == (["a late", "deadline_exceeded"], {"hang": 1})


def test_failed_lookups_cost_no_worker_but_a_broken_model_does(run):
    async def fail(pool):
        sent = ["good", *["outage"] * 6, "break", 1, 2, 3, 4]
        return [await outcome(pool, [item]) for item in sent]

    outcomes, restarts = run(fail)
    assert codes(outcomes) == [
        ["good"],
        *["model_failed"] * 6,
        ["break"],
        *["model_failed"] * 3,
        [4],
    ]
    assert restarts == {"broken": 1}


def test_a_crash_in_a_task_that_a_hook_started_is_traced_to_its_item(run):
    async def beside_a_larger_request(pool):
        return await asyncio.gather(outcome(pool, ["task"]), outcome(pool, ["slow"] * 3))

    (error, answers), _ = run(beside_a_larger_request)
    assert (error.code, answers) == ("worker_died", ["slow"] * 3)
    assert "instances[0]" in str(error)


def test_one_tenants_crash_does_not_refuse_anothers_equal_item(run):
    async def send(pool, tenant, id):
        stats = RequestStats(id, request_headers={"x-tenant": tenant, "x-request-id": id})
        with pool.open_request(stats) as request:
            return await pool.submit(["same"], request=request, fails_items=True)

    async def in_turn(pool):
        return [await send(pool, *each) for each in (("bad", "1"), ("good", "2"), ("bad", "3"))]

    ([crashed], [answer], [refused]), _ = run(in_turn)
    assert (crashed.code, answer) == ("worker_died", "same")
    assert "the same input crashed the model" in str(refused)


def test_a_request_may_cost_only_so_many_workers(run):
    async def send(pool):
        with pool.open_request(RequestStats()) as request:
            request.max_fatal_items = 1
            await pool.submit([f"{n} fatal" for n in range(50)], request=request, fails_items=True)

    with pytest.raises(RequestError, match="Too many of this request's items"):
        run(send, max_batch_size=1)


def test_the_time_in_a_hung_lookup_is_not_counted_as_queue_time(run):
    async def hang(pool):
        stats = RequestStats()
        with pytest.raises(RequestError), pool.open_request(stats) as request:
            await pool.submit(["hang"], request=request)
        return stats.started

    assert run(hang, timeout=1.5)[0] is not None


def test_a_hang_is_not_blamed_on_a_hook_that_was_running_beside_it(run):
    async def together(pool):
        return await asyncio.gather(outcome(pool, ["busy"]), outcome(pool, ["spin late"]))

    (answers, error), restarts = run(together, chunk_timeout=1, timeout=20)
    assert (answers, error.status) == (["busy"], 504)
    assert restarts["hang"] <= 2
