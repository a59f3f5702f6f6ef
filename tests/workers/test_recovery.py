"""Finding the input that kills workers, against a simulated worker."""

import asyncio
import random

from hypothesis import example, given
from hypothesis import strategies as st

from surehand.core.settings import Settings
from surehand.core.telemetry import RequestStats
from surehand.workers.admission import AdmissionController
from surehand.workers.ipc import HandlerCall, ShardResult
from surehand.workers.recovery import ExitReason, WorkerExit, recover
from surehand.workers.request import InflightRequest


def shard_of(items, admission):
    request = InflightRequest(RequestStats(), 0, admission, on_close=None)
    request.hold_bytes(len(items))
    return request.enqueue(items, {}, "[{}]")


def work_until_crash(held, size, rng):
    """Answer chunks in any order, and return the first that holds a negative item, if any does."""
    while held:
        first = rng.choice(list(held))
        shared = [each for each in held if not held[each].is_quarantined]
        waiting = [
            (each, position)
            for each in (shared if first in shared else [first])
            for position in held[each].request.unanswered(held[each].positions)
        ]
        chunk = rng.sample(waiting, min(size, len(waiting)))
        if any(held[each].request.items[position] < 0 for each, position in chunk):
            return chunk
        for each, position in chunk:
            shard = held[each]
            done = len(shard.request.unanswered(shard.positions)) == 1
            answer = {position: shard.request.items[position] * 2}
            shard.request.add_result(shard, ShardResult(each, answer, done, None, None, 0))
            if done:
                del held[each]
    return None


@given(
    st.lists(st.lists(st.integers(-1, 30), min_size=1, max_size=12), min_size=1, max_size=8),
    st.integers(1, 16),
    st.sampled_from(["hang", "crash", "killed"]),
    st.randoms(),
)
@example([[1, -1, 2], [3]], 4, "crash", random.Random(0))
def test_only_fatal_items_fail_and_each_costs_at_most_three_workers(inputs, size, cause, rng):
    async def simulate():
        admission = AdmissionController(Settings())
        held = dict(enumerate(shard_of(items, admission) for items in inputs))
        requests = [shard.request for shard in held.values()]
        crashes = 0
        while chunk := work_until_crash(held, size, rng):
            crashes += 1
            worker_exit = WorkerExit(0, ExitReason(cause, "ended"), HandlerCall(chunk, 0), "", held)
            held = dict(enumerate(recover("m", worker_exit)))
        for items, request in zip(inputs, requests):
            if -1 in items:
                assert items[int(str(request.outcome.exception())[1:].partition("]")[0])] == -1
            else:
                assert request.outcome.result() == [item * 2 for item in items]
            request.dequeue()
        assert crashes <= 3 * sum(items.count(-1) for items in inputs)
        assert admission.items == 0

    asyncio.run(simulate())


def test_a_request_that_kills_workers_before_it_reaches_the_handler_is_not_tried_for_ever():
    async def simulate():
        admission = AdmissionController(Settings())
        shards = [shard_of([1], admission), shard_of([1, 2, 3], admission)]
        small, large = (shard.request for shard in shards)
        for _ in range(4):
            assert not large.outcome.done()
            held = dict(enumerate(shards))
            shards = recover(
                "m", WorkerExit(0, ExitReason("killed", "ended"), HandlerCall([], 0), "", held)
            )
        assert large.outcome.exception().code == "worker_died"
        assert [shard.request for shard in shards] == [small]

    asyncio.run(simulate())
