"""Tells a broken worker from a run of bad inputs, by trying an input that is known to be good."""

from __future__ import annotations

from collections.abc import Set
from concurrent.futures import TimeoutError
from typing import Any, Callable

from surehand.core.engine.event_loop import EventLoop
from surehand.core.engine.hooks import Hooks
from surehand.core.engine.scheduler import HookContext
from surehand.core.engine.watchdog import Watchdog
from surehand.core.errors import ModelFailed, OutOfMemory, RequestError

_FAILURES_BEFORE_CHECK = 3
_ASYNC_HOOK_SECONDS = 2  # No other work runs during a check.


class HealthCheck:
    """It runs only in a worker that the server would replace, which is one with a watchdog.

    An async hook's failure does not count, because a new worker would not mend the service that
    it waits for.
    """

    def __init__(
        self, hooks: Hooks, watchdog: Watchdog, loop: EventLoop, async_hooks: Set[str]
    ) -> None:
        self._loop = loop
        self._async_hooks = async_hooks
        self._hooks = hooks
        self._watchdog = watchdog
        self._failures = 0
        """How many requests have failed in the handler since it last answered an item."""
        self._known_good: tuple[Any, HookContext] | None = None
        self._keeps_callers_items = True

    @property
    def is_due(self) -> bool:
        has_run_of_failures = self._failures >= _FAILURES_BEFORE_CHECK
        return has_run_of_failures and bool(self._known_good) and self._watchdog.is_enabled

    def note_answer(self, item: Any, context: HookContext) -> None:
        self._failures = 0
        if self._keeps_callers_items:
            self._known_good = item, context

    def note_failure(self) -> None:
        self._failures += 1

    def ignore_callers_items(self) -> None:
        """Keep to what has been answered so far: the warm-up's example, or else nothing."""
        self._keeps_callers_items = False

    def run(self, try_stream: Callable[[Any, HookContext], None] | None = None) -> None:
        """End the worker if the known input now fails. `try_stream` takes `predict`'s place."""
        assert self._known_good
        hooks, (item, context) = self._hooks, self._known_good
        self._failures = 0
        try:
            value = hooks.validate(item)
            if "preprocess" in self._async_hooks:
                try:
                    work = hooks.call_async("preprocess", value, context)
                    value = self._loop.run(work, _ASYNC_HOOK_SECONDS)
                except (RequestError, TimeoutError):
                    return
            else:
                value = hooks.preprocess(value, context)
            hooks.cost(value, context)
            if try_stream:
                try_stream(value, context)
                return
            [answer] = hooks.predict([value], [context])
            if "postprocess" not in self._async_hooks:
                hooks.postprocess(answer, context)
        except (ModelFailed, OutOfMemory) as error:
            self._watchdog.end_unhealthy(error)
        except RequestError:
            pass  # The handler refused on purpose.
