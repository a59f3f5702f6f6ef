"""Calls an async `preprocess` or `postprocess` under the same conditions as a plain one."""

from __future__ import annotations

import time
import types
from collections.abc import Coroutine, Generator
from functools import partial
from typing import Any

from surehand.core.devices.resources import without_gradients
from surehand.core.devices.selection import make_current
from surehand.core.engine.async_calls import AsyncCall
from surehand.core.engine.engine import Engine
from surehand.core.engine.event_loop import stack_of
from surehand.core.engine.hooks import Hooks
from surehand.core.engine.model_calls import current_job
from surehand.core.logs import logger

_TIMER_SLACK_SECONDS = 0.05  # The front end's timer may cancel a job just before its deadline.


class AsyncHooks:
    def __init__(self, engine: Engine, hooks: Hooks) -> None:
        self._engine = engine
        self._hooks = hooks
        self._last_late_job = -1

    async def run(self, call: AsyncCall) -> Any:
        current_job.set((call.progress.job, self._engine.call_model))
        make_current(getattr(self._engine.handler, "device", "cpu"))
        watch = partial(self._watch, call)
        return await self._hooks.call_async(call.hook, call.value, call.progress.context, watch)

    @types.coroutine
    def _watch(self, call: AsyncCall, work: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await the hook, and tell the observer whenever its code is running.

        Many calls are under way at once, so only that can show which one crashed the worker.
        """
        engine, thrown = self._engine, None
        while True:
            engine.loop.note_progress()
            engine.observer.before_async_step(call.progress.job, call.index)
            try:
                with without_gradients():
                    awaited = work.throw(thrown) if thrown else work.send(None)
            except StopIteration as end:
                return end.value
            finally:
                engine.observer.after_async_step()
            try:
                yield awaited
            except BaseException as error:
                thrown = error
                self._log_if_late(call, work)
            else:
                thrown = None

    def _log_if_late(self, call: AsyncCall, work: object) -> None:
        job, serial = call.progress.job, call.progress.serial
        is_late = time.monotonic() >= job.deadline - _TIMER_SLACK_SECONDS
        if is_late and serial != self._last_late_job:
            self._last_late_job = serial
            logger.warning(
                "%s: %s was still waiting at the deadline, at:\n%s",
                *(job.label(call.index), call.hook, stack_of(work)),
                extra={"fields": {"request_id": job.stats.id}},
            )
