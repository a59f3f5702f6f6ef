"""A decoded request in the front, and the pieces of it that workers hold."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surehand.core.engine.job import Job
from surehand.core.errors import QueueFull, RequestError
from surehand.core.protocol.messages import DecodedRequest
from surehand.core.telemetry.request_stats import RequestStats
from surehand.server.visit import Visit
from surehand.workers.admission import AdmissionController
from surehand.workers.ipc import Reply

_UNANSWERED = object()


class Order:
    """It holds the items until they are answered, so that any of them can be run again."""

    def __init__(
        self, call: DecodedRequest[Any], visit: Visit, backlog: AdmissionController
    ) -> None:
        self.call = call
        self.stats = visit.stats
        self.deadline = visit.deadline
        self.size = visit.bytes
        self.answer_bytes = 0
        self.pieces: set[Shard] = set()
        self.outcome: asyncio.Future[list[Any]] = asyncio.get_running_loop().create_future()
        self._answers: list[Any] = [_UNANSWERED] * len(call.items)
        self._backlog = backlog
        self._waiting = 0
        self._count(len(call.items))

    def take(self, piece: Shard, reply: Reply) -> None:
        if self.outcome.done():
            return
        for position, answer in reply.answers.items():
            self._answers[position] = answer
        self._count(-len(reply.answers))
        self.stats.started = self.stats.started or reply.started
        self.stats.model_seconds += reply.model_seconds
        if reply.error:
            self.fail(reply.error)
        elif reply.done:
            self.pieces.remove(piece)
            if not self.pieces:
                self.outcome.set_result(self._answers)

    def fail(self, error: RequestError) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)
            self._count(-self._waiting)

    def is_still_in_time(self) -> bool:
        """Refuses the request if not."""
        try:
            self._backlog.check_time(len(self._answers), self._waiting)
        except QueueFull as error:
            self.fail(error)
            return False
        return True

    def close(self) -> None:
        self._count(-self._waiting)
        self.pieces.clear()
        if not self.outcome.cancel() and not self.outcome.cancelled():
            self.outcome.exception()  # Or asyncio logs one that came as the caller left.

    def unanswered(self, positions: Sequence[int]) -> list[int]:
        return [each for each in positions if self._answers[each] is _UNANSWERED]

    def _count(self, change: int) -> None:
        self._waiting += change
        self._backlog.add_items(change, len(self._answers))


@dataclass(eq=False)
class Shard:
    order: Order
    positions: Sequence[int]
    strikes: int = 0
    """The deaths of workers that it may have caused."""
    suspected_at: int | None = None
    """Set for one item that was in the handler when the worker in this slot died."""

    def __post_init__(self) -> None:
        self.order.pieces.add(self)

    def divide(self, groups: Sequence[Sequence[int]]) -> list[Shard]:
        self.order.pieces.remove(self)
        return [Shard(self.order, each, self.strikes, self.suspected_at) for each in groups]

    def job(self) -> Job:
        call, order = self.order.call, self.order
        items = [call.items[position] for position in self.positions]
        alone = self.suspected_at is not None
        stats = RequestStats(order.stats.id)
        return Job(
            items, call.parameters, order.deadline, call.item_label, stats, self.positions, alone
        )
