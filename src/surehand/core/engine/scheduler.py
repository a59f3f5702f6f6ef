"""What is waiting to run: whose turn it is, and which items go together."""

from __future__ import annotations

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

from surehand.core.engine.budget import Budget
from surehand.core.engine.job import Job
from surehand.core.schema.signature import Arguments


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
        self.lane_key: Hashable = job if job.alone else (arguments.key, is_small)
        self.unanswered = len(values)
        self.next_index = 0
        self.window: list[QueuedItem] = []
        """Preprocessed items that join the lane once there are enough to sort."""
        self.window_cost = 0.0
        self.in_lane: dict[int, QueuedItem] = {}
        """By index, the costliest first."""


class QueuedItem(NamedTuple):
    """A preprocessed item. Entries sort costliest first, then by arrival."""

    minus_cost: float
    serial: int
    position: int
    task: JobProgress
    value: Any

    @property
    def cost(self) -> float:
        return -self.minus_cost


class BatchQueue:
    """The sorted items of the requests that have equal parameters, and so may share a call."""

    def __init__(self) -> None:
        self.tasks: set[JobProgress] = set()
        self.unprepared: OrderedDict[JobProgress, None] = OrderedDict()
        """The tasks that have items left, none of them in the lane."""
        self._entries: list[QueuedItem] = []

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, task: JobProgress) -> None:
        self.tasks.add(task)
        self.unprepared[task] = None

    def take_window(self, task: JobProgress) -> None:
        del self.unprepared[task]
        for entry in sorted(task.window):
            task.in_lane[entry.position] = entry
            insort(self._entries, entry)
        task.window, task.window_cost = [], 0.0

    def remove(self, task: JobProgress) -> None:
        self.tasks.remove(task)
        self.unprepared.pop(task, None)
        for entry in task.in_lane.values():
            del self._entries[bisect_left(self._entries, entry)]
        task.in_lane, task.window = {}, []

    def cut(self, task: JobProgress, budget: Budget) -> list[QueuedItem]:
        """Take out the chunk that holds this task's costliest item, with any request's items.

        Chunks are marked off from the top, so taking one leaves the others as well matched.
        """
        entries = self._entries
        position = bisect_left(entries, next(iter(task.in_lane.values())))
        start = stop = 0
        while stop <= position:
            start, stop = stop, stop + budget.capacity(entries[stop].cost)
        chunk = entries[start:stop]
        del entries[start:stop]
        for _, _, position, owner, _ in chunk:
            del owner.in_lane[position]
            if not owner.in_lane and owner.next_index < len(owner.values):
                self.unprepared[owner] = None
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
        self._oldest_was_passed = False

    def __bool__(self) -> bool:
        return bool(self._by_age)

    def add(self, task: JobProgress) -> None:
        self._by_age[task.serial] = task
        chunks = math.ceil(len(task.values) / self._chunk_items)
        heapq.heappush(self._by_size, (chunks, task.serial))

    def remove(self, task: JobProgress) -> None:
        del self._by_age[task.serial]
        if len(self._by_size) > 2 * len(self._by_age):
            self._by_size = [each for each in self._by_size if each[1] in self._by_age]
            heapq.heapify(self._by_size)

    def oldest(self) -> JobProgress:
        return next(iter(self._by_age.values()))

    def take(self) -> JobProgress:
        while self._by_size[0][1] not in self._by_age:
            heapq.heappop(self._by_size)
        oldest = self.oldest()
        task = oldest if self._oldest_was_passed else self._by_age[self._by_size[0][1]]
        self._oldest_was_passed = task is not oldest
        return task
