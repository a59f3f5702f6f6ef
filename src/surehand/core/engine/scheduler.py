"""What is waiting to run: whose turn it is, and which items go together."""

from __future__ import annotations

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from surehand.core.errors import RequestError
from surehand.core.schema.signature import Arguments
from surehand.core.telemetry import RequestStats

_SUCCESSES_PER_RISE = 16
_RISE = 1.25
# Items are sorted this many chunks at a time: enough to leave little padding, and few enough
# that a request of any size holds a bounded number of preprocessed items.
_CHUNKS_PER_WINDOW = 32


@dataclass(eq=False)
class Job:
    items: Sequence[Any]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    deadline: float = math.inf
    """On the clock of `time.monotonic`."""
    item_label: str = "instances[{}]"
    """How an error names an item."""
    stats: RequestStats = field(default_factory=RequestStats)
    positions: Sequence[int] = ()
    """Where these items stand in their request, if they are only part of it."""
    alone: bool = False
    """Whether to keep it out of other requests' chunks."""

    answers: list[Any] = field(default_factory=list, init=False)
    answered: list[int] = field(default_factory=list, init=False)
    """The index of each answer, as it comes."""
    error: RequestError | None = field(default=None, init=False)
    done: bool = field(default=False, init=False)

    def label(self, index: int) -> str:
        return self.item_label.format(self.positions[index] if self.positions else index)

    def result(self) -> list[Any]:
        if self.error:
            raise self.error
        return self.answers


class JobProgress:
    """A job's progress through the engine."""

    def __init__(
        self, job: Job, serial: int, values: list[Any], arguments: Arguments, chunk_items: int
    ) -> None:
        self.job = job
        self.serial = serial
        self.values = values
        self.arguments = arguments
        # A small request's chunk is not filled from a large one, whose items it would wait for.
        is_small = len(values) <= chunk_items
        self.queue_key: Hashable = job if job.alone else (arguments.key, is_small)
        self.unanswered = len(values)
        self.next_index = 0
        self.window: list[QueuedItem] = []
        """Preprocessed items that join the lane once there are enough to sort."""
        self.window_cost = 0.0
        self.queued: dict[int, QueuedItem] = {}
        """By index, the costliest first."""


class QueuedItem(NamedTuple):
    """A preprocessed item. Entries sort costliest first, then by arrival."""

    negative_cost: float
    serial: int
    position: int
    progress: JobProgress
    value: Any

    @property
    def cost(self) -> float:
        return -self.negative_cost


class BatchQueue:
    """The sorted items of the requests that have equal parameters, and so may share a call."""

    def __init__(self) -> None:
        self.jobs: set[JobProgress] = set()
        self.to_preprocess: OrderedDict[JobProgress, None] = OrderedDict()
        """The tasks that have items left, none of them in the lane."""
        self._items: list[QueuedItem] = []

    def __len__(self) -> int:
        return len(self._items)

    def add(self, progress: JobProgress) -> None:
        self.jobs.add(progress)
        self.to_preprocess[progress] = None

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
        """Take out the chunk that holds this task's costliest item, with any request's items.

        Chunks are marked off from the top, so taking one leaves the others as well matched.
        """
        items = self._items
        position = bisect_left(items, next(iter(progress.queued.values())))
        start = stop = 0
        while stop <= position:
            start, stop = stop, stop + budget.capacity(items[stop].cost)
        chunk = items[start:stop]
        del items[start:stop]
        for _, _, position, owner, _ in chunk:
            del owner.queued[position]
            if not owner.queued and owner.next_index < len(owner.values):
                self.to_preprocess[owner] = None
        return chunk


class FairQueue:
    """The smallest and the oldest request take turns: small ones pass, and large ones go on.

    Size counts whole chunks, so requests that fit in one go in the order that they came.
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
        self._by_age[progress.serial] = progress
        chunks = math.ceil(len(progress.values) / self._chunk_items)
        heapq.heappush(self._by_size, (chunks, progress.serial))

    def remove(self, progress: JobProgress) -> None:
        del self._by_age[progress.serial]
        if len(self._by_size) > 2 * len(self._by_age):
            self._by_size = [each for each in self._by_size if each[1] in self._by_age]
            heapq.heapify(self._by_size)

    def oldest(self) -> JobProgress:
        return next(iter(self._by_age.values()))

    def take(self) -> JobProgress:
        while self._by_size[0][1] not in self._by_age:
            heapq.heappop(self._by_size)
        oldest = self.oldest()
        progress = oldest if self._oldest_is_next else self._by_age[self._by_size[0][1]]
        self._oldest_is_next = progress is not oldest
        return progress


class ChunkBudget:
    """A chunk's load is its items times its largest cost, since all are padded to that."""

    def __init__(self, max_items: int, max_load: float | None, costs_vary: bool) -> None:
        self._max_items = max_items
        self._max_load = max_load or math.inf
        self._ceiling = math.inf
        self._successes = 0
        self.window_items = max_items * (_CHUNKS_PER_WINDOW if costs_vary else 1)
        self.window_cost = self._max_load * _CHUNKS_PER_WINDOW

    def capacity(self, largest_cost: float) -> int:
        """How many items fit beside and including one of this cost. One over budget runs alone."""
        load = min(self._max_load, self._ceiling)
        if largest_cost * self._max_items <= load:
            return self._max_items
        return max(1, int(load // largest_cost))

    def lower(self, failed_load: float) -> None:
        self._ceiling = min(self._ceiling, failed_load / 2)
        self._successes = 0

    def restore(self) -> None:
        self._ceiling = math.inf

    def note_success(self) -> None:
        self._successes += 1
        if self._successes % _SUCCESSES_PER_RISE == 0:
            self._ceiling *= _RISE


Budget = ChunkBudget  # REEXPORT
