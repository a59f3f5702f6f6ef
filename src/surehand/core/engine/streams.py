"""The items that run a step at a time: which may start, and which take the next step."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from surehand.core.engine.scheduler import ChunkBudget, FairQueue, Job, JobProgress, QueuedItem
from surehand.core.engine.stepper import Stepper
from surehand.core.errors import TOO_LATE, DeadlineExceeded, RequestError, SlowReader
from surehand.core.settings import Settings

MAX_PAUSE_SECONDS = 2
"""For how long a stream that waits for its reader may keep a place that another item needs."""
NOT_STARTED: Any = object()


@dataclass(eq=False)
class Stream:
    """One item, from when it is given a place until it is released."""

    item: QueuedItem
    group: Hashable
    """Only streams of the same group share a step."""
    state: Any = NOT_STARTED
    pieces: list[Any] = field(default_factory=list)
    """The pieces so far, if they are to be joined into one answer."""
    is_text: bool = True
    """Whether all those pieces are text."""
    bytes: int = 0
    """The memory that those pieces take."""
    opened: float = 0.0
    paused_since: float = math.inf
    seconds: float = 0.0
    """Its share of the time that its steps took."""

    @property
    def job(self) -> Job:
        return self.item.progress.job


class StreamScheduler:
    """Gives items places in order, within the limits, and lets the open streams take turns."""

    def __init__(self, stepper: Stepper, settings: Settings, budget: ChunkBudget) -> None:
        self.jobs = FairQueue(settings.max_batch_size)
        """Those with items that have no place yet."""
        self._is_batched = stepper.is_batched
        self._needs_every_item = stepper.needs_every_item
        self._places = settings.max_batch_size
        self._max_cost = stepper.max_cost or settings.max_batch_cost or math.inf
        self._budget = budget
        self.held_back: set[JobProgress] = set()
        """The jobs that get no more places for now. They are left out of `jobs`."""
        self._waiting: list[Stream] = []
        self._open: OrderedDict[Stream, None] = OrderedDict()

    @property
    def has_work(self) -> bool:
        """A `Client`'s thread may read this during another's step, so it iterates over copies."""
        if any(not stream.job.is_paused for stream in tuple(self._open)):
            return True
        if waiting := self._next_waiting():
            return self._fits(waiting)
        return bool(self.jobs) or not all(map(self._must_wait, tuple(self.held_back)))

    @property
    def is_full(self) -> bool:
        """Whether an item is waiting for a place."""
        return bool(self._next_waiting())

    @property
    def has_free_place(self) -> bool:
        return not self.is_full and len(self._open) < self._places

    def expired(self) -> dict[Job, RequestError]:
        """Return the jobs that are past their deadline, or too far behind to keep their places."""
        now = time.monotonic()
        for stream in self._open:
            is_paused = stream.job.is_paused
            stream.paused_since = min(stream.paused_since, now) if is_paused else math.inf
        oldest = [self.jobs.oldest()] if self.jobs else []
        jobs = [each.job for each in (*self._open, *self._waiting)]
        jobs += [each.job for each in (*self.held_back, *oldest)]
        expired: dict[Job, RequestError] = {
            job: DeadlineExceeded(TOO_LATE) for job in jobs if job.deadline <= now
        }
        if not expired and (waiting := self._next_waiting()) and not self._fits(waiting):
            slowest = min(self._open, key=lambda stream: stream.paused_since)
            if now - slowest.paused_since >= MAX_PAUSE_SECONDS:
                expired[slowest.job] = SlowReader(
                    "the stream was not being read, and another request needed its place. "
                    "Read it faster, or raise max_batch_size"
                )
        return expired

    def next_job(self) -> JobProgress | None:
        """Give the free places to the items that wait, and return the job whose item is next."""
        self._fill_places()
        for progress in [each for each in self.held_back if not self._must_wait(each)]:
            self.held_back.remove(progress)
            self.jobs.add(progress)
        while not self.is_full and (chosen := self.jobs.take()):
            if not self._must_wait(chosen):
                return chosen
            self.jobs.discard(chosen)
            self.held_back.add(chosen)
        return None

    def add(self, item: QueuedItem) -> None:
        progress = item.progress
        is_alone = progress.job.alone or not self._is_batched
        group = object() if is_alone else progress.step_groups.pop(item.position, None)
        if self._needs_every_item and group is None:
            group = progress.context.arguments.key
        self._waiting.append(Stream(item, group))
        self._fill_places()

    def unstarted(self) -> list[Stream]:
        return [s for s in self._open if s.state is NOT_STARTED and not s.job.is_paused]

    def next_step(self) -> list[Stream]:
        """Return the streams that share the next step, and put them behind the others."""
        ready = (s for s in self._open if s.state is not NOT_STARTED and not s.job.is_paused)
        if not (first := next(ready, None)):
            return []
        group = [first, *(stream for stream in ready if stream.group == first.group)]
        for stream in group:
            self._open.move_to_end(stream)
        return group

    def started(self) -> list[Stream]:
        return [stream for stream in self._open if stream.state is not NOT_STARTED]

    def is_open(self, stream: Stream) -> bool:
        return stream in self._open

    def close(self, stream: Stream) -> None:
        del self._open[stream]

    def remove(self, progress: JobProgress) -> list[Stream]:
        """Forget a job that has ended, and return its streams that are still open."""
        self.jobs.discard(progress)
        self.held_back.discard(progress)
        self._waiting = [each for each in self._waiting if each.job is not progress.job]
        return [stream for stream in self._open if stream.job is progress.job]

    def _must_wait(self, progress: JobProgress) -> bool:
        """One job may not take every place, unless all of it fits in one batch."""
        job = progress.job
        if job.is_paused or (self._is_batched and len(job.items) <= self._places):
            return job.is_paused
        own = sum(stream.job is job for stream in (*self._open, *self._waiting))
        return own >= self._places - self._places // 8

    def _fill_places(self) -> None:
        """No item overtakes another here, so that a costly one does not wait for ever."""
        while (stream := self._next_waiting()) and self._fits(stream):
            self._waiting.remove(stream)
            self._open[stream] = None

    def _next_waiting(self) -> Stream | None:
        return next((stream for stream in self._waiting if not stream.job.is_paused), None)

    def _fits(self, stream: Stream) -> bool:
        if self._needs_every_item and any(each.group != stream.group for each in self._open):
            return False
        costs = [each.item.cost for each in (*self._open, stream)]
        return not self._open or (
            len(costs) <= self._places
            and sum(costs) <= self._max_cost
            and self._budget.is_safe(len(costs), max(costs))
        )
