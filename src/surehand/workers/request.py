"""A request from its arrival to its answer, and the shards of it that workers run."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from surehand.core.engine.scheduler import ChunkSize
from surehand.core.errors import TOO_LATE, CallerLeft, DeadlineExceeded, QueueFull, RequestError
from surehand.core.protocol.messages import as_request_error
from surehand.core.telemetry import RequestStats
from surehand.workers.admission import AdmissionController
from surehand.workers.ipc import RunShard, ShardResult

# Most requests end sooner than this, and watching for a disconnect would only slow them.
_UNWATCHED_SECONDS = 0.05
_UNANSWERED = object()
_PARTLY_SENT = object()

OnEvents = Callable[[Sequence[tuple[int, Any]], Mapping[int, Any]], None]
"""Takes new pieces and then new answers, both by position. It may raise to fail the request."""


class InflightRequest:
    """A context in which a request has a deadline and counts against the queue's limits.

    It opens before the body is read, and closes once the response is sent. Any exception inside
    comes out as a `RequestError`. It keeps the items, so that they can run again after a crash.
    """

    items: Sequence[Any] = ()
    parameters: Mapping[str, Any]
    item_label: str
    fails_items: bool
    outcome: asyncio.Future[list[Any]]
    """All the answers, or the first error. Like those above, it is set by `enqueue`."""
    wants_usage = False
    on_events: OnEvents | None = None
    """If it is set, the request streams, and this gets the pieces and answers as they come."""
    on_pieces: Callable[[Sequence[tuple[int, Any]]], None] | None = None
    """Like `on_events`, for a classic handler, whose answer and error still come from `submit`."""
    is_paused = False
    streamed_error: RequestError | None = None
    """The first failure that went out as an event, for the log and the metrics."""

    def __init__(
        self,
        stats: RequestStats,
        deadline: float,
        admission: AdmissionController,
        on_close: Callable[[InflightRequest, RequestError | None], None],
    ) -> None:
        self.stats = stats
        self.deadline = deadline
        self.callers: tuple[str, ...] = ()
        """The models whose `surehand.call` led to this request, from the first to the last."""
        self.max_fatal_items = math.inf
        """How many more of its items may crash or hang a worker, and still fail alone."""
        self.bytes = 0
        """How many it holds in memory: those of its body, and later those of its response."""
        self.answer_bytes = 0
        self.shards: set[Shard] = set()
        """Those that have not finished."""
        self._admission = admission
        self._on_close = on_close
        self._answers: list[Any] = []
        self._queued_items = 0
        self._task: Any = None
        self._abort_error: RequestError | None = None
        self._is_watched = False
        self._wait_for_disconnect: Callable[[], Awaitable[object]] | None = None
        self._disconnect_task: asyncio.Future[None] | None = None

    def __enter__(self) -> InflightRequest:
        self._task = asyncio.current_task()
        self._timer = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, self._start_watch)
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        task, self._task = self._task, None
        self.on_events = self.on_pieces = None
        self._timer.cancel()
        self.stop_watching_caller()
        self._admission.bytes -= self.bytes
        is_cancelled = isinstance(raised, asyncio.CancelledError)
        error = None
        if is_cancelled:
            error = self._abort_error or CallerLeft()
        elif raised:
            error = as_request_error(raised)
        self._on_close(self, error)
        if self._abort_error and hasattr(task, "uncancel"):
            task.uncancel()
        # A cancellation that `abort` did not cause belongs to the caller, and passes through.
        if error and error is not raised and (self._abort_error or not is_cancelled):
            raise error from None

    def abort(self, error: RequestError) -> None:
        """Interrupt whatever the request is waiting for, so that the context raises `error`."""
        if self._task and not self._abort_error:
            self._abort_error = error
            self._task.cancel()

    def abort_on_disconnect(self, wait: Callable[[], Awaitable[object]]) -> None:
        """`wait` returns when the caller has gone."""
        self._wait_for_disconnect = wait
        if self._is_watched:
            self._disconnect_task = asyncio.ensure_future(self._abort_after(wait))

    def check_bytes(self, count: int) -> None:
        self._admission.check_bytes(count, self.bytes)

    def hold_bytes(self, count: int) -> None:
        self.check_bytes(count)
        self.bytes += count
        self._admission.bytes += count

    def hold_response(self, count: int) -> None:
        """Count the response's bytes in place of the body's. A response is never refused."""
        self.stop_watching_caller()  # ASGI also reports a disconnect when the response ends.
        self.hold_unsent(count - self.bytes)

    def hold_unsent(self, change: int) -> None:
        """Count more or fewer bytes that wait to be sent."""
        self.bytes += change
        self._admission.bytes += change

    def enqueue(
        self,
        items: Sequence[Any],
        parameters: Mapping[str, Any],
        item_label: str,
        fails_items: bool = False,
    ) -> Shard:
        """Count the items as queued, and return one shard that holds them all."""
        self.items, self.parameters, self.item_label = items, parameters, item_label
        self.fails_items = fails_items
        self.outcome = asyncio.get_running_loop().create_future()
        self._answers = [_UNANSWERED] * len(items)
        self._count_queued(len(items))
        # A range pickles slowly.
        return Shard(self, (0,) if len(items) == 1 else range(len(items)))

    def dequeue(self) -> None:
        if self._queued_items:
            self._count_queued(-self._queued_items)
        self.shards.clear()
        self.items = self._answers = []
        if not self.outcome.cancel() and not self.outcome.cancelled():
            self.outcome.exception()  # Otherwise asyncio logs an error that nobody awaited.
        del self.outcome  # A slow reader should hold only its response in memory.

    def add_result(self, shard: Shard, result: ShardResult) -> None:
        if self.is_settled:
            return
        for position, _ in result.pieces:
            self._answers[position] = _PARTLY_SENT
        for position, answer in result.answers.items():
            self._answers[position] = None if self.on_events else answer
        self._count_queued(-len(result.answers))
        self.stats.started = self.stats.started or result.started
        self.stats.model_seconds += result.model_seconds
        if self.stats.spans is not None:
            self.stats.spans += result.spans
        try:
            if self.on_events and (result.pieces or result.answers):
                self.on_events(result.pieces, result.answers)
            elif self.on_pieces and result.pieces:
                self.on_pieces(result.pieces)
        except Exception as error:
            self.fail(as_request_error(error))
            return
        if result.error:
            self.fail(result.error)
        elif result.done:
            self.shards.remove(shard)
            if not self.shards:
                self.outcome.set_result(self._answers)

    def fail(self, error: RequestError) -> None:
        if not self.is_settled:
            self.outcome.set_exception(error)
            self._count_queued(-self._queued_items)

    def fail_item(self, shard: Shard, error: RequestError) -> None:
        """Fail the shard's one item or, unless the request fails by item, the whole request."""
        if not self.fails_items:
            self.fail(error)
            return
        [position] = shard.positions
        self.add_result(shard, ShardResult(0, {position: error}, True, None, None, 0))

    @property
    def is_settled(self) -> bool:
        """Whether it has its answers or an error, or has left the queue."""
        return not self.shards or self.outcome.done()

    def fail_if_late(self) -> bool:
        """Refuse the request after all if the queue ahead of it has turned out to be too slow."""
        try:
            self._admission.check_time(len(self.items), self._queued_items)
        except QueueFull as error:
            self.fail(error)
            return True
        return False

    def unanswered(self, positions: Sequence[int]) -> list[int]:
        return [each for each in positions if self._answers[each] is _UNANSWERED]

    def partly_sent(self, positions: Sequence[int]) -> list[int]:
        """Return those of the items that have sent a piece and not ended. They cannot run again."""
        return [each for each in positions if self._answers[each] is _PARTLY_SENT]

    def _count_queued(self, change: int) -> None:
        self._queued_items += change
        self._admission.add_items(change, len(self.items))

    def _start_watch(self) -> None:
        self._is_watched, left = True, max(0, self.deadline - time.monotonic())
        late = DeadlineExceeded(TOO_LATE)
        self._timer = asyncio.get_running_loop().call_later(left, self.abort, late)
        if self._wait_for_disconnect:
            self.abort_on_disconnect(self._wait_for_disconnect)

    def stop_watching_caller(self) -> None:
        self._wait_for_disconnect = None
        if self._disconnect_task:
            self._disconnect_task.cancel()

    async def _abort_after(self, wait: Callable[[], Awaitable[object]]) -> None:
        await wait()
        self.abort(CallerLeft())


@dataclass(eq=False)
class Shard:
    """The items of one request that go to one worker."""

    request: InflightRequest
    positions: Sequence[int]
    attempts: int = 0
    """How many workers have died in a way that this shard may have caused."""
    quarantine_slot: int | None = None
    """Set for a single item that was in the handler when the worker in this slot died."""
    priority: int = 0
    """After a worker's death, shards run from the highest priority, and then from the oldest."""
    is_suspect: bool = False
    """Whether it has an input that was in a step on which a worker died, after sending a piece."""
    chunk_limit: ChunkSize | None = None
    """The limit that was set because a worker died on a chunk with this item."""

    def __post_init__(self) -> None:
        self.request.shards.add(self)

    @property
    def is_quarantined(self) -> bool:
        return self.quarantine_slot is not None

    @property
    def is_unfinished(self) -> bool:
        return self in self.request.shards and not self.request.is_settled

    def split(self, groups: Sequence[Sequence[int]]) -> list[Shard]:
        self.request.shards.remove(self)
        return [replace(self, positions=each) for each in groups]

    def to_command(self, shard_id: int, with_headers: bool = False) -> RunShard:
        request, stats = self.request, self.request.stats
        return RunShard(
            shard_id,
            stats.id,
            dict(stats.request_headers) if with_headers else None,
            stats.spans is not None,
            [request.items[position] for position in self.positions],
            request.parameters,
            request.deadline,
            request.item_label,
            self.positions,
            alone=self.is_suspect or self.is_quarantined,
            fails_items=request.fails_items,
            streams=bool(request.on_events or request.on_pieces),
            wants_usage=request.wants_usage,
            is_reader_behind=request.is_paused,
        )
