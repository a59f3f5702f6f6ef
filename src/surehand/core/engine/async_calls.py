"""Runs the calls of async hooks on the event loop, a limited number at a time."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, Callable

from surehand.core.engine.event_loop import EventLoop
from surehand.core.engine.scheduler import Job, JobProgress, QueuedItem
from surehand.core.errors import RequestError


@dataclass
class Retry:
    """Items of a failed chunk, which run together again once each has been preprocessed anew."""

    items: list[QueuedItem]
    missing: int


@dataclass(eq=False)
class AsyncCall:
    """One call of `preprocess` or `postprocess` for one item."""

    hook: str
    progress: JobProgress
    index: int
    value: Any
    """The hook's argument, and then its result."""
    retry: Retry | None = None
    error: RequestError | None = None


class AsyncCalls:
    """Jobs take turns at a free place, so a small one does not wait for all of a large one.

    The engine's thread uses the public methods. The private ones run on the event loop, which
    starts the next call as soon as one ends, even while the engine is inside `predict`.
    """

    def __init__(
        self,
        loop: EventLoop,
        limit: int,
        run: Callable[[AsyncCall], Awaitable[Any]],
        wake: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._limit = limit
        self._run = run
        self._wake = wake
        self._ended: deque[AsyncCall] = deque()
        self._room = 1
        self._postprocessing: dict[Job, int] = {}
        # Only the event loop changes these.
        self._waiting: OrderedDict[tuple[Job, str], deque[AsyncCall]] = OrderedDict()
        self._held_back: OrderedDict[tuple[Job, str], deque[AsyncCall]] = OrderedDict()
        self._tasks: dict[Job, set[asyncio.Future[None]]] = {}
        self._running = 0

    @property
    def has_ended_calls(self) -> bool:
        return bool(self._ended)

    @property
    def postprocessing(self) -> int:
        """How many calls of `postprocess` have been added and not yet taken."""
        return sum(self._postprocessing.values())

    def add(self, calls: list[AsyncCall]) -> None:
        calls = [call for call in calls if not call.progress.job.done]
        for call in calls:
            if call.hook == "postprocess":
                job = call.progress.job
                self._postprocessing[job] = self._postprocessing.get(job, 0) + 1
        self._loop.call_soon(self._add, calls)

    def take_ended(self) -> AsyncCall:
        call = self._ended.popleft()
        if call.hook == "postprocess" and (job := call.progress.job) in self._postprocessing:
            self._postprocessing[job] -= 1
            if not self._postprocessing[job]:
                del self._postprocessing[job]
        return call

    def cancel(self, job: Job) -> None:
        self._postprocessing.pop(job, None)
        self._loop.call_soon(self._cancel, job)

    def set_room(self, items: int) -> None:
        """Start no `preprocess` while this many results are waiting, which bounds their memory."""
        self._room = items
        if items > 0:
            self._loop.call_soon(self._start_more)

    def _add(self, calls: list[AsyncCall]) -> None:
        for call in calls:
            key = call.progress.job, call.hook
            queue = self._held_back.get(key) or self._waiting.setdefault(key, deque())
            (queue.appendleft if call.retry else queue.append)(call)
        self._start_more()

    def _cancel(self, job: Job) -> None:
        for hook in ("preprocess", "postprocess"):
            self._waiting.pop((job, hook), None)
            self._held_back.pop((job, hook), None)
        # The places are freed now, so that a hook which ignores its cancellation cannot keep one.
        for task in self._tasks.pop(job, ()):
            task.cancel()
            self._running -= 1
        self._start_more()

    def _start_more(self) -> None:
        while self._running < self._limit:
            has_room = len(self._ended) < self._room
            queues = self._held_back if has_room and self._held_back else self._waiting
            if not queues:
                return
            key, calls = queues.popitem(last=False)
            if calls[0].hook == "preprocess" and not has_room:
                self._held_back[key] = calls
                continue
            call = calls.popleft()
            if calls:
                self._waiting[key] = calls
            self._running += 1
            self._tasks.setdefault(key[0], set()).add(asyncio.ensure_future(self._call(call)))

    async def _call(self, call: AsyncCall) -> None:
        job = call.progress.job
        try:
            call.value = await self._run(call)
        except RequestError as error:
            call.value, call.error = None, error
        task = asyncio.current_task()
        if not task or task not in self._tasks.get(job, ()):
            return  # It was cancelled.
        self._tasks[job].remove(task)
        if not self._tasks[job]:
            del self._tasks[job]
        self._running -= 1
        self._ended.append(call)
        if len(self._ended) == 1:
            self._wake()
        self._start_more()
