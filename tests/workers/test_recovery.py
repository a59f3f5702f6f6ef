"""The recovery policy, with the real engine and worker loop in a simulated process."""

import asyncio
import logging
import math
import pickle
import time
from functools import partial

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.engines import engine_for
from surehand import Handler
from surehand.core.engine.scheduler import ChunkSize
from surehand.core.engine.watchdog import Watchdog
from surehand.core.settings import Settings
from surehand.core.telemetry import RequestStats
from surehand.workers.admission import AdmissionController
from surehand.workers.ipc import CallRecord, HandlerCall, frame
from surehand.workers.loop import WorkerLoop
from surehand.workers.recovery import (
    REMEMBER_SECONDS,
    ExitReason,
    RecoveryPolicy,
    WorkerExit,
    run_order,
)
from surehand.workers.request import InflightRequest

DEADLY, RAISES = -1, -2


class Death(KeyboardInterrupt):
    """The one kind of exception that the engine lets through."""


def die(cause, *_):
    raise Death(cause)


@pytest.fixture(autouse=True)
def _simulated_watchdog(monkeypatch, caplog):
    monkeypatch.setattr(Watchdog, "is_enabled", True)
    monkeypatch.setattr(Watchdog, "end_unhealthy", partial(die, "broken"))
    caplog.set_level(logging.CRITICAL, "surehand")


class Mortal(Handler):
    """Doubles numbers. Its faults are set for each worker by `Pool`."""

    calls = 0

    def cost(self, item):
        return abs(item) if self.faults.get("costs_vary") else 1

    def predict(self, items, mode: str = ""):
        self.calls += 1
        self.sizes.append(len(items))
        faults = self.faults
        is_worn_out = self.calls == faults.get("dies_at_call")
        if DEADLY in items or is_worn_out or len(items) > faults.get("most_items", math.inf):
            die(faults.get("cause", "crash"))
        if RAISES in items or self.calls >= faults.get("breaks_at_call", math.inf):
            raise RuntimeError
        return [item * 2 for item in items]


class Pool:
    """One slot, whose worker is replaced until every request has its outcome."""

    def __init__(self, size, **faults):
        self.size, self.faults = size, faults
        self.now, self.deaths, self.sizes = 0, 0, []
        self.admission = AdmissionController(Settings())
        self.policy = RecoveryPolicy("m", lambda *_: None, lambda: self.now)

    def run(self, requests, **parameters):
        """Return each request's answers or error."""

        async def main():
            waiting = [self.shard_of(items, parameters) for items in requests]
            opened = [shard.request for shard in waiting]
            while waiting:
                waiting = self._run_worker(waiting)
            outcomes = [each.outcome.exception() or each.outcome.result() for each in opened]
            for request in opened:
                request.dequeue()
            assert self.admission.items == 0
            return outcomes

        return asyncio.run(main())

    def shard_of(self, items, parameters):
        deadline = time.monotonic() + 1000
        request = InflightRequest(RequestStats(), deadline, self.admission, on_close=None)
        request.hold_bytes(len(items))
        return request.enqueue(items, parameters, "[{}]")

    def _run_worker(self, shards):
        for shard in shards:
            self.policy.refuse_crashing_inputs(shard)
        shards = [shard for shard in shards if not shard.request.is_settled]
        self._held = dict(enumerate(sorted(shards, key=run_order)))
        jobs = [shard.to_command(number) for number, shard in self._held.items()]
        self._unread = frame([self.policy.chunk_limit(), *jobs])
        engine, record = engine_for(Mortal, max_batch_size=self.size), CallRecord()
        engine.handler.faults, engine.handler.sizes = self.faults, self.sizes
        try:
            WorkerLoop(self, engine, record).run()
        except ConnectionError:
            return []
        except Death as death:
            self.deaths += 1
            assert self.deaths < 500
            reason = ExitReason(str(death), "ended")
            return self.policy.recover(WorkerExit(0, reason, record.read(), "", self._held))

    # The worker's socket, which closes once the worker has nothing left to do

    def recv(self, _, dont_wait):
        unread, self._unread = self._unread, b""
        if dont_wait and not unread:
            raise BlockingIOError
        return unread

    def sendall(self, framed):
        for result in pickle.loads(framed[8:]).results:
            shard = self._held[result.shard_id]
            shard.request.add_result(shard, result)
            if result.done:
                del self._held[result.shard_id]


def requests_of(lowest):
    return st.lists(st.lists(st.integers(lowest, 30), min_size=1, max_size=12), max_size=10)


def doubled(items):
    return [item * 2 for item in items]


@given(requests_of(DEADLY), st.integers(1, 16), st.sampled_from(["crash", "killed", "cuda"]))
@example([[1, -1, 2], [3], [-1]], 4, "crash")
def test_a_deadly_input_fails_alone_and_costs_no_worker_once_it_is_known(requests, size, cause):
    pool = Pool(size, cause=cause)
    # Each copy may take down one chunk before the first has run alone, twice.
    for most_deaths in (2 + sum(items.count(DEADLY) for items in requests), 0):
        pool.deaths = 0
        for items, outcome in zip(requests, pool.run(requests), strict=True):
            if DEADLY in items:
                assert items[int(str(outcome)[1:].partition("]")[0])] == DEADLY
            else:
                assert outcome == doubled(items)
        assert pool.deaths <= most_deaths
    assert pool.policy.chunk_limit() == ChunkSize()


@given(requests_of(DEADLY), st.integers(1, 16))
def test_an_input_that_hangs_fails_alone_and_costs_two_workers_each_time(requests, size):
    pool = Pool(size, cause="hang")
    for items, outcome in zip(requests, pool.run(requests), strict=True):
        assert outcome.status == 504 if DEADLY in items else outcome == doubled(items)
    assert pool.deaths <= 2 * sum(items.count(DEADLY) for items in requests)


@given(
    requests_of(DEADLY),
    st.integers(1, 16),
    st.integers(2, 8),
    st.integers(1, 16),
    st.booleans(),
    st.sampled_from(["crash", "killed", "cuda", "stall"]),
)
@example([[n] * 4 for n in range(10)], 8, 3, 16, False, "crash")
def test_no_good_request_fails_whatever_else_kills_workers(
    requests, size, call, most_items, costs_vary, cause
):
    pool = Pool(size, dies_at_call=call, most_items=most_items, costs_vary=costs_vary, cause=cause)
    for items, outcome in zip(requests, pool.run(requests), strict=True):
        assert outcome.status >= 500 if DEADLY in items else outcome == doubled(items)


@given(st.integers(2, 64), st.integers(1, 63), st.sampled_from(["crash", "hang", "killed"]))
@example(32, 16, "crash")
@example(64, 1, "hang")
def test_chunks_that_are_too_large_cost_at_most_three_workers(size, most_items, cause):
    pool = Pool(size, most_items=most_items, cause=cause)
    assert pool.run([[1] * 200]) == [[2] * 200]
    assert pool.deaths <= 3


def test_an_item_in_quarantine_gives_way_to_other_requests_only_once():
    async def simulate():
        pool, crash = Pool(2), ExitReason("crash", "ended")
        held = {number: pool.shard_of([number, number], {}) for number in range(3)}
        orders = []
        for dying in (0, 1):
            (at,) = [at for at, shard in held.items() if shard.request.items[0] == dying]
            call = HandlerCall([(at, 0), (at, 1)], 2, ChunkSize(), is_first=False)
            shards = pool.policy.recover(WorkerExit(0, crash, call, "", held))
            held = dict(enumerate(sorted(shards, key=run_order)))
            orders.append([shard.request.items[0] for shard in held.values()])
        return orders

    assert asyncio.run(simulate()) == [[1, 2, 0, 0], [0, 0, 2, 1, 1]]


def test_chunks_shrink_by_their_items_where_a_cheaper_chunk_is_the_one_that_kills():
    pool = Pool(32, most_items=4, costs_vary=True)
    items = [30] * 40 + [1] * 600
    assert pool.run([items]) == [doubled(items)]
    assert pool.deaths <= 4


def test_a_crash_on_a_chunk_of_a_size_that_has_passed_shrinks_nothing():
    pool = Pool(8, dies_at_call=30)
    assert pool.run([[1] * 1000]) == [[2] * 1000]
    assert pool.deaths > 2
    assert pool.policy.chunk_limit() == ChunkSize()


def test_a_limit_on_chunks_is_logged_with_its_setting_and_expires(caplog):
    caplog.set_level(logging.WARNING, "surehand")
    pool = Pool(32, most_items=16)
    pool.run([[1] * 64])
    assert "lower max_batch_size" in caplog.text
    assert pool.policy.chunk_limit().load == 16
    pool.now = REMEMBER_SECONDS
    assert pool.policy.chunk_limit() == ChunkSize()


def test_a_deadly_input_is_refused_only_with_its_parameters_and_only_for_a_while():
    pool = Pool(4)
    pool.run([[DEADLY]])
    (refusal,) = pool.run([[5, DEADLY]])
    assert (refusal.code, pool.deaths) == ("worker_died", 2)
    assert str(refusal).startswith("[1]: the same input crashed the model")
    pool.run([[DEADLY]], mode="other")
    assert pool.deaths == 4
    pool.now = REMEMBER_SECONDS
    pool.run([[DEADLY]])
    assert pool.deaths == 6


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(2, 10))
def test_only_three_requests_fail_for_each_worker_that_breaks(size, call):
    pool, requests = Pool(size, breaks_at_call=call), [[n] for n in range(60)]
    outcomes = pool.run(requests)
    failed = sum(outcome != doubled(items) for items, outcome in zip(requests, outcomes))
    assert pool.deaths > 0
    assert failed <= 3 * (pool.deaths + 1)


@given(st.lists(st.lists(st.sampled_from([RAISES, RAISES, 1]), min_size=1), max_size=20))
def test_no_run_of_bad_inputs_replaces_a_healthy_worker(requests):
    pool = Pool(4)
    outcomes = pool.run([[7], *requests])
    for items, outcome in zip([[7], *requests], outcomes, strict=True):
        assert outcome.code == "model_failed" if RAISES in items else outcome == doubled(items)
    assert pool.deaths == 0


def test_a_death_during_an_audit_is_no_requests_fault():
    async def simulate():
        pool, record = Pool(1), CallRecord()
        shards = [pool.shard_of([1], {})]
        record.write_audit()
        for _ in range(10):
            reason, held = ExitReason("crash", "ended"), dict(enumerate(shards))
            [shard] = shards = pool.policy.recover(WorkerExit(0, reason, record.read(), "", held))
        assert not shard.attempts
        assert not shard.request.outcome.done()
        assert pool.policy.audit_resumes_at
        record.end_step(has_results=False)
        assert not record.read().is_audit

    asyncio.run(simulate())


def test_a_request_that_kills_workers_before_it_reaches_the_handler_is_not_tried_for_ever():
    async def simulate():
        pool, between_calls = Pool(1), HandlerCall([], 0, ChunkSize(), is_first=True)
        shards = [pool.shard_of([1], {}), pool.shard_of([1, 2, 3], {})]
        small, large = (shard.request for shard in shards)
        for _ in range(4):
            assert not large.outcome.done()
            reason, held = ExitReason("killed", "ended"), dict(enumerate(shards))
            shards = pool.policy.recover(WorkerExit(0, reason, between_calls, "", held))
        assert large.outcome.exception().code == "worker_died"
        assert [shard.request for shard in shards] == [small]

    asyncio.run(simulate())
