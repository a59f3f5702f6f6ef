"""Runs the calls of async hooks on the event loop, a limited number at a time."""

from __future__ import annotations

import asyncio
from collections import OrderedDict, deque
from contextvars import copy_context
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from surehand.core.engine.event_loop import EventLoop
from surehand.core.engine.hooks import Hooks
from surehand.core.engine.scheduler import Job, JobProgress, QueuedItem
from surehand.core.engine.watched_tasks import start_task
from surehand.core.errors import RequestError

if TYPE_CHECKING:
    from surehand.core.engine.async_engine import AsyncEngine


@dataclass
class Retry:
    """Items of a failed chunk, which run together again once each has been preprocessed anew."""

    items: list[QueuedItem]
    missing: int


@dataclass(eq=False)
class HookCall:
    """One call of `preprocess` or `postprocess` for one item."""

    engine: AsyncEngine
    hook: str
    progress: JobProgress
    index: int
    value: Any
    """The hook's argument, and then its result."""
    retry: Retry | None = None
    error: RequestError | None = None


_Queues = OrderedDict[tuple[Job, str], deque[HookCall]]
_HOOKS = "preprocess", "postprocess"


class HookTasks:
    """Jobs take turns to start a call, so a small one does not wait for all of a large one.

    The engine's thread uses the public methods. The private ones run on the event loop, which
    starts the next call as soon as one ends, even while the engine is inside `predict`.
    """

    def __init__(self, loop: EventLoop, limit: int, hooks: Hooks) -> None:
        self._loop = loop
        self._limit = limit
        # One job may not use the whole limit, or its hung calls would stop every other job.
        self._limit_per_job = limit - limit // 8
        self._hooks = hooks
        self._context = copy_context()
        self._postprocessing: dict[Job, int] = {}
        # Both threads use these two.
        self._ended: deque[HookCall] = deque()
        self._room = 1
        # Only the event loop changes these.
        self._waiting: _Queues = OrderedDict()
        self._without_room: _Queues = OrderedDict()
        self._at_job_limit: _Queues = OrderedDict()
        self._tasks: dict[Job, set[asyncio.Future[None]]] = {}
        self._running = 0

    @property
    def has_ended_calls(self) -> bool:
        return bool(self._ended)

    @property
    def postprocessing(self) -> int:
        """How many calls of `postprocess` have been added and not yet taken."""
        return sum(self._postprocessing.values())

    def add(self, calls: list[HookCall]) -> None:
        calls = [call for call in calls if not call.progress.job.done]
        for call in calls:
            if call.hook == "postprocess":
                job = call.progress.job
                self._postprocessing[job] = self._postprocessing.get(job, 0) + 1
        self._loop.call_soon(self._add, calls)

    def take_ended(self) -> HookCall:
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
        """Pause `preprocess` when this many results are waiting, which bounds their memory."""
        self._room = items
        if items > 0:
            self._loop.call_soon(self._start_more)

    def _add(self, calls: list[HookCall]) -> None:
        for call in calls:
            key = call.progress.job, call.hook
            queue = self._without_room.get(key) or self._at_job_limit.get(key)
            queue = queue or self._waiting.setdefault(key, deque())
            (queue.appendleft if call.retry else queue.append)(call)
        self._start_more()

    def _cancel(self, job: Job) -> None:
        for queues in (self._waiting, self._without_room, self._at_job_limit):
            for hook in _HOOKS:
                queues.pop((job, hook), None)
        # These stop counting against the limit now, because a hook may ignore its cancellation.
        for task in self._tasks.pop(job, ()):
            task.cancel()
            self._running -= 1
        self._start_more()

    def _start_more(self) -> None:
        while self._running < self._limit:
            has_room = len(self._ended) < self._room
            queues = self._without_room if has_room and self._without_room else self._waiting
            if not queues:
                return
            key, calls = queues.popitem(last=False)
            if calls[0].hook == "preprocess" and not has_room:
                self._without_room[key] = calls
                continue
            tasks = self._tasks.setdefault(key[0], set())
            if len(tasks) >= self._limit_per_job:
                self._at_job_limit[key] = calls
                continue
            call = calls.popleft()
            if calls:
                self._waiting[key] = calls
            self._running += 1
            # In the current context, it would see the variables of the call that has just ended.
            tasks.add(self._context.copy().run(start_task, call, self._call(call)))

    async def _call(self, call: HookCall) -> None:
        job = call.progress.job
        try:
            call.value = await self._hooks.call_async(call.hook, call.value, call.progress.context)
        except RequestError as error:
            call.value, call.error = None, error
        task = asyncio.current_task()
        if not task or task not in self._tasks.get(job, ()):
            return  # It was cancelled.
        self._tasks[job].remove(task)
        if not self._tasks[job]:
            del self._tasks[job]
        self._running -= 1
        for key in [(job, hook) for hook in _HOOKS if (job, hook) in self._at_job_limit]:
            self._waiting[key] = self._at_job_limit.pop(key)
        self._ended.append(call)
        if len(self._ended) == 1:
            call.engine.wake()
        self._start_more()
