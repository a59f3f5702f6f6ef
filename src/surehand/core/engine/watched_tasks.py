"""Runs async hooks, and the tasks that they start, under the same conditions as plain hooks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine, Generator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Callable

from surehand.core.devices.resources import without_gradients
from surehand.core.devices.selection import make_current
from surehand.core.engine.event_loop import stack_of
from surehand.core.engine.model_calls import current_job
from surehand.core.logs import logger

if TYPE_CHECKING:
    from surehand.core.engine.hook_tasks import HookCall

_TIMER_SLACK_SECONDS = 0.05  # The front end's timer may cancel a job just before its deadline.

_current: ContextVar[HookCall] = ContextVar("current_call")


def start_task(call: HookCall, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Call this on the event loop, in a context that belongs to `call` alone."""
    _current.set(call)
    current_job.set((call.progress.job, call.engine.call_model))
    make_current(getattr(call.engine.handler, "device", "cpu"))
    loop = asyncio.get_running_loop()
    if not loop.get_task_factory():
        loop.set_task_factory(_make_task)
    return loop.create_task(work)


def _make_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    current = _current.get(None)
    return asyncio.Task(_Watched(work, current) if current else work, loop=loop, **options)


class _Watched(Coroutine[Any, Any, Any]):
    """A coroutine that tells the observer whenever it is running.

    Many calls are under way at once, so only that can show which one crashed the worker.
    """

    def __init__(self, work: Coroutine[Any, Any, Any], call: HookCall) -> None:
        self._work = work
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)  # Libraries read `cr_frame` and the like.

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        return self._step(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        self._log_if_late()
        return self._step(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        job = self._call.progress.job
        if job.done and not job.error:  # The task has outlived its call, as a pool's may.
            return resume(*arguments)
        engine = self._call.engine
        with engine.async_lock, without_gradients():
            engine.loop.note_progress()
            engine.observer.before_async_step(job, self._call.index)
            try:
                return resume(*arguments)
            finally:
                engine.observer.after_async_step()

    def _log_if_late(self) -> None:
        call, progress, job = self._call, self._call.progress, self._call.progress.job
        is_late = job.error and time.monotonic() >= job.deadline - _TIMER_SLACK_SECONDS
        if is_late and not progress.has_logged_wait and (stack := stack_of(self._work)):
            progress.has_logged_wait = True
            logger.warning(
                "%s: %s was still waiting at the deadline, at:\n%s",
                *(job.label(call.index), call.hook, stack),
                extra={"fields": {"request_id": job.stats.id}},
            )
