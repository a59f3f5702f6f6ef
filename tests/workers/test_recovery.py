"""Finding the input that kills workers, against a simulated worker."""

import asyncio
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from surehand.core.protocol.messages import DecodedRequest
from surehand.core.settings import Settings
from surehand.core.telemetry.request_stats import RequestStats
from surehand.workers.admission import AdmissionController
from surehand.workers.ipc import Reply
from surehand.workers.recorder import LastCall
from surehand.workers.recovery import ExitReason, WorkerExit, recover
from surehand.workers.request import Order, Shard


def orders_of(requests, backlog):
    visits = [
        SimpleNamespace(stats=RequestStats(), deadline=0, bytes=len(each)) for each in requests
    ]
    calls = [DecodedRequest(items, {}, "[{}]", list) for items in requests]
    return [Order(call, visit, backlog) for call, visit in zip(calls, visits)]


def work_until_death(held, size, rng):
    """Answers chunks in any order. Gives the chunk that holds a negative item, if it meets one."""
    while held:
        ticket = rng.choice(list(held))
        shared = [each for each in held if held[each].suspected_at is None]
        waiting = [
            (each, position)
            for each in (shared if ticket in shared else [ticket])
            for position in held[each].order.unanswered(held[each].positions)
        ]
        chunk = rng.sample(waiting, min(size, len(waiting)))
        if any(held[each].order.call.items[position] < 0 for each, position in chunk):
            return chunk
        for each, position in chunk:
            piece = held[each]
            done = len(piece.order.unanswered(piece.positions)) == 1
            answer = {position: piece.order.call.items[position] * 2}
            piece.order.take(piece, Reply(each, answer, done, None, None, 0))
            if done:
                del held[each]
    return None


@given(
    st.lists(st.lists(st.integers(-1, 30), min_size=1, max_size=12), min_size=1, max_size=8),
    st.integers(1, 16),
    st.sampled_from(["hang", "crash", "killed"]),
    st.randoms(),
)
def test_only_deadly_items_fail_and_each_costs_at_most_three_workers(requests, size, cause, rng):
    async def simulate():
        backlog = AdmissionController(Settings())
        orders = orders_of(requests, backlog)
        held = dict(enumerate(Shard(order, range(len(order.call.items))) for order in orders))
        deaths = 0
        while chunk := work_until_death(held, size, rng):
            deaths += 1
            death = WorkerExit(0, ExitReason(cause, "ended"), LastCall(chunk, 0), "", held)
            held = dict(enumerate(recover("m", death)))
        for items, order in zip(requests, orders):
            if -1 in items:
                assert items[int(str(order.outcome.exception())[1:].partition("]")[0])] == -1
            else:
                assert order.outcome.result() == [item * 2 for item in items]
            order.close()
        assert deaths <= 3 * sum(items.count(-1) for items in requests)
        assert backlog.items == 0

    asyncio.run(simulate())


def test_a_request_that_kills_workers_before_it_reaches_the_handler_is_not_tried_for_ever():
    async def simulate():
        small, large = orders_of([[1], [1, 2, 3]], AdmissionController(Settings()))
        pieces = [Shard(small, [0]), Shard(large, [0, 1, 2])]
        for _ in range(4):
            assert not large.outcome.done()
            death = WorkerExit(
                0, ExitReason("killed", "ended"), LastCall([], 0), "", dict(enumerate(pieces))
            )
            pieces = recover("m", death)
        assert large.outcome.exception().code == "worker_died"
        assert [piece.order for piece in pieces] == [small]

    asyncio.run(simulate())
