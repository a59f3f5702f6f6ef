"""The engine's jobs and queues: which job runs next, and which items share a chunk."""

from __future__ import annotations

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from surehand.core.errors import RequestError
from surehand.core.pieces import CountedAnswer, Usage
from surehand.core.request import Request
from surehand.core.schema.raw import SCALAR_TYPES
from surehand.core.schema.signature import Arguments
from surehand.core.telemetry import RequestStats

_SUCCESSES_PER_RISE = 16
_RISE = 1.25
# Items are sorted this many chunks at a time: enough to leave little padding, and few enough
# that a request of any size holds a bounded number of preprocessed items.
_CHUNKS_PER_WINDOW = 32
_MAX_UNTAKEN_PIECES = 256


@dataclass(eq=False)
class Job:
    """One request, or one part of a request, as the engine sees it."""

    items: Sequence[Any]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    deadline: float = math.inf
    """The time, by `time.monotonic`, at which the job fails if it has not ended."""
    item_label: str = "instances[{}]"
    """The pattern with which an error message names an item."""
    stats: RequestStats = field(default_factory=RequestStats)
    positions: Sequence[int] = ()
    """Each item's index in the whole request, if this job is only a part of it."""
    alone: bool = False
    """Whether the job's items must not share a chunk with those of other jobs."""
    fails_items: bool = False
    """Whether an item's failure becomes its answer, a `RequestError`, and the job goes on."""
    streams: bool = False
    """Whether the caller reads `pieces` as they come."""
    wants_usage: bool = False
    """Whether each answer is a `CountedAnswer`."""
    is_reader_behind: bool = False
    """The host sets this while it holds more pieces than it wants to."""

    pieces: deque[tuple[int, Any]] | None = field(default=None, init=False)
    """The index and value of each piece that the host has not taken, if the job streams."""
    answers: list[Any] = field(default_factory=list, init=False)
    answered: list[int] = field(default_factory=list, init=False)
    """The indexes of the items answered so far, in the order of their answers."""
    error: RequestError | None = field(default=None, init=False)
    done: bool = field(default=False, init=False)

    @property
    def is_paused(self) -> bool:
        return self.is_reader_behind or len(self.pieces or ()) >= _MAX_UNTAKEN_PIECES

    def add_piece(self, index: int, piece: Any) -> None:
        if self.pieces is None:  # Most jobs have none, and an empty deque is slow to make.
            self.pieces = deque()
        self.pieces.append((index, piece))

    def take_pieces(self) -> list[tuple[int, Any]]:
        return [self.pieces.popleft() for _ in range(len(self.pieces))] if self.pieces else []

    def label(self, index: int) -> str:
        return self.item_label.format(self.positions[index] if self.positions else index)

    def result(self) -> list[Any]:
        if self.error:
            raise self.error
        return self.answers


class HookContext:
    """What a hook's call needs from the job, besides the item."""

    def __init__(self, arguments: Arguments, stats: RequestStats) -> None:
        self.arguments = arguments
        self.stats = stats

    @cached_property
    def request(self) -> Request:
        return Request(self.stats.id, self.stats.request_headers)


class JobProgress:
    """A job's progress through the engine."""

    is_stepped = False
    """Whether its items run a step at a time, instead of in `predict`."""
    sent: set[int] | None = None
    """The indexes of the items that have sent a piece."""

    def __init__(self, job: Job, serial: int, arguments: Arguments, chunk_items: int) -> None:
        self.job = job
        self.serial = serial
        self.context = HookContext(arguments, job.stats)
        # Small and large jobs have separate queues, so that a small job's chunk is not filled up
        # with a large job's items, which would delay it.
        is_small = len(job.items) <= chunk_items
        self.queue_key: Hashable = job if job.alone else (arguments.key, is_small)
        self.unanswered = len(job.items)
        self.failures = 0
        self.has_logged_wait = False
        self.pending: deque[tuple[int, Any]] = deque()
        """The index and validated value of each item that waits for a plain `preprocess`."""
        self.prefetched: list[object] = []
        """The handler's work on the pending items, with the next item's last."""
        self.window: list[QueuedItem] = []
        """Preprocessed items, which join the batch queue once there are enough of them to sort."""
        self.window_cost = 0.0
        self.queued: dict[int, QueuedItem] = {}
        """The job's items that are in the batch queue, by index, in the order in which they run."""
        self.endings: dict[int, Ending] = {}
        """By index, for the items that are in `postprocess`."""
        self.step_groups: dict[int, Hashable] = {}
        """By index, the `Stream.group` in which each item of a failed step starts again."""


class Ending(NamedTuple):
    """What is known of an item besides its answer, if its job streams or wants usage."""

    usage: Usage | None
    has_pieces: bool
    """If it has none of its own, a stream gets the whole answer as one piece."""
    last_piece: Any = None

    def apply(self, job: Job, index: int, answer: Any) -> Any:
        """Add what is left of the item's stream to the job, and return the job's answer."""
        if job.streams and not self.has_pieces:
            job.add_piece(index, answer)
        elif job.streams and self.last_piece is not None:
            job.add_piece(index, self.last_piece)
        return CountedAnswer(answer, self.usage) if job.wants_usage else answer


class QueuedItem(NamedTuple):
    """A preprocessed item. Items sort with the costliest first, and then by arrival."""

    negative_cost: float
    serial: int
    position: int
    progress: JobProgress
    value: Any

    @property
    def cost(self) -> float:
        return -self.negative_cost

    @property
    def is_mutable(self) -> bool:
        return type(self.value) not in SCALAR_TYPES

    @property
    def has_sent(self) -> bool:
        """Whether the caller may have seen a piece, so that the item must never run again."""
        return self.position in (self.progress.sent or ())

    def send(self, piece: Any) -> None:
        progress = self.progress
        progress.job.add_piece(self.position, piece)
        progress.sent = progress.sent or set()
        progress.sent.add(self.position)


class BatchQueue:
    """The sorted items of all jobs that have equal parameters, and so may share a chunk."""

    def __init__(self) -> None:
        self.jobs: set[JobProgress] = set()
        self.to_preprocess: OrderedDict[JobProgress, None] = OrderedDict()
        """The jobs that have items left to preprocess and none in this queue."""
        self._items: list[QueuedItem] = []

    def __len__(self) -> int:
        return len(self._items)

    def add(self, progress: JobProgress) -> None:
        self.jobs.add(progress)
        if progress.pending:
            self.to_preprocess[progress] = None

    @property
    def cost(self) -> float:
        return -sum(item.negative_cost for item in self._items)

    def enqueue(self, item: QueuedItem) -> None:
        item.progress.queued[item.position] = item
        insort(self._items, item)

    def enqueue_window(self, progress: JobProgress) -> None:
        del self.to_preprocess[progress]
        for item in sorted(progress.window):
            progress.queued[item.position] = item
            insort(self._items, item)
        progress.window, progress.window_cost = [], 0.0

    def remove(self, progress: JobProgress) -> None:
        self.jobs.remove(progress)
        self.to_preprocess.pop(progress, None)
        for item in progress.queued.values():
            del self._items[bisect_left(self._items, item)]
        progress.queued, progress.window = {}, []

    def take_chunk(self, progress: JobProgress, budget: ChunkBudget) -> list[QueuedItem]:
        """Remove and return the chunk that holds this job's first queued item.

        The chunk may hold other jobs' items too. Chunk boundaries are counted from the start of the
        queue, so that the remaining chunks still hold items of similar cost.
        """
        items = self._items
        position = bisect_left(items, next(iter(progress.queued.values())))
        start = stop = 0
        while stop <= position:
            start, stop = stop, stop + budget.capacity(items[stop].cost)
        return self._take(start, stop)

    def take_item(self, progress: JobProgress) -> QueuedItem:
        """Remove and return this job's first queued item."""
        position = bisect_left(self._items, next(iter(progress.queued.values())))
        return self._take(position, position + 1)[0]

    def _take(self, start: int, stop: int) -> list[QueuedItem]:
        chunk = self._items[start:stop]
        del self._items[start:stop]
        for _, _, position, owner, _ in chunk:
            del owner.queued[position]
            if not owner.queued and owner.pending:
                self.to_preprocess[owner] = None
        return chunk


class FairQueue:
    """Chooses the next job, alternating between the smallest and the oldest.

    So a small job can overtake a large one, and the large one still gets every other turn. Size is
    counted in whole chunks, so jobs that fit in one chunk run in order of arrival.
    """

    def __init__(self, chunk_items: int) -> None:
        self._chunk_items = chunk_items
        self.serials = itertools.count()
        self._by_age: OrderedDict[int, JobProgress] = OrderedDict()
        self._by_size: list[tuple[int, int]] = []
        self._oldest_is_next = False

    def __bool__(self) -> bool:
        return bool(self._by_age)

    def add(self, progress: JobProgress) -> None:
        if progress.serial in self._by_age:
            return
        self._by_age[progress.serial] = progress
        chunks = math.ceil(len(progress.job.items) / self._chunk_items)
        heapq.heappush(self._by_size, (chunks, progress.serial))

    def discard(self, progress: JobProgress) -> None:
        self._by_age.pop(progress.serial, None)
        if not self._by_age:
            self._by_size.clear()
        elif len(self._by_size) > 2 * len(self._by_age):
            self._by_size = [each for each in set(self._by_size) if each[1] in self._by_age]
            heapq.heapify(self._by_size)

    def oldest(self) -> JobProgress:
        return next(iter(self._by_age.values()))

    def take(self) -> JobProgress | None:
        """Return the next job to run. Drop any whose remaining items are all in async hooks."""
        while self._by_age:
            progress = self._take_any()
            if progress.queued or progress.pending:
                return progress
            self.discard(progress)
        return None

    def _take_any(self) -> JobProgress:
        while self._by_size[0][1] not in self._by_age:
            heapq.heappop(self._by_size)
        oldest = self.oldest()
        progress = oldest if self._oldest_is_next else self._by_age[self._by_size[0][1]]
        self._oldest_is_next = progress is not oldest
        return progress


class ChunkSize(NamedTuple):
    """A chunk's load is its number of items times its largest cost, as all are padded to that."""

    items: float = math.inf
    load: float = math.inf

    def fits_in(self, other: ChunkSize) -> bool:
        return self.items <= other.items and self.load <= other.load


class ChunkBudget:
    """Limits the size of a chunk. The limit drops when memory runs out, and recovers slowly."""

    def __init__(self, max_items: int, max_load: float | None, costs_vary: bool) -> None:
        self._max_items = max_items
        self._max_load = max_load or math.inf
        self._ceiling = math.inf
        self._successes = 0
        self.limit = ChunkSize()
        """A further limit, which the server sets after a chunk has killed a worker."""
        self.window_items = max_items * (_CHUNKS_PER_WINDOW if costs_vary else 1)
        self.window_cost = self._max_load * _CHUNKS_PER_WINDOW

    def capacity(self, largest_cost: float) -> int:
        """Return how many items fit in a chunk with this largest cost. It is at least one."""
        items = min(self._max_items, self.limit.items)
        load = min(self._max_load, self._ceiling, self.limit.load)
        return max(1, int(items if largest_cost * items <= load else load // largest_cost))

    def is_safe(self, items: int, largest_cost: float) -> bool:
        """Whether this size is within the limits that past failures have set."""
        load = min(self._ceiling, self.limit.load)
        return items <= self.limit.items and items * largest_cost <= load

    def room(self, queues: Collection[BatchQueue], held_back: Collection[JobProgress] = ()) -> int:
        """Return how many more preprocessed items may wait, apart from those of `held_back`."""
        uncounted = [item for progress in held_back for item in progress.queued.values()]
        if self.window_cost < math.inf:
            cost = sum(each.cost for each in queues) - sum(item.cost for item in uncounted)
            if cost >= self.window_cost:
                return 0
        return self.window_items - sum(map(len, queues)) + len(uncounted)

    def lower(self, failed_load: float) -> None:
        self._ceiling = min(self._ceiling, failed_load / 2)
        self._successes = 0

    def restore(self) -> None:
        self._ceiling = math.inf

    def note_success(self) -> None:
        self._successes += 1
        if self._successes % _SUCCESSES_PER_RISE == 0:
            self._ceiling *= _RISE
