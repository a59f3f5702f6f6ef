"""Tells a broken worker from a run of bad inputs, by trying an input that is known to be good."""

from __future__ import annotations

from typing import Any

from surehand.core.engine.hooks import Hooks
from surehand.core.engine.watchdog import Watchdog
from surehand.core.errors import RequestError
from surehand.core.schema.signature import Arguments

_FAILURES_BEFORE_CHECK = 3


class HealthCheck:
    """It runs only in a worker that the server would replace, which is one with a watchdog."""

    def __init__(self, hooks: Hooks, watchdog: Watchdog) -> None:
        self._hooks = hooks
        self._watchdog = watchdog
        self._failures = 0
        """How many requests have failed in the handler since it last answered an item."""
        self._known_good: tuple[Any, Arguments] | None = None
        self._keeps_callers_items = True

    @property
    def is_due(self) -> bool:
        has_run_of_failures = self._failures >= _FAILURES_BEFORE_CHECK
        return has_run_of_failures and bool(self._known_good) and self._watchdog.is_enabled

    def note_answer(self, item: Any, arguments: Arguments) -> None:
        self._failures = 0
        if self._keeps_callers_items:
            self._known_good = item, arguments

    def note_failure(self) -> None:
        self._failures += 1

    def ignore_callers_items(self) -> None:
        """Keep to what has been answered so far: the warm-up's example, or else nothing."""
        self._keeps_callers_items = False

    def run(self) -> None:
        """End the worker if the known input now fails."""
        assert self._known_good
        hooks, (item, arguments) = self._hooks, self._known_good
        self._failures = 0
        try:
            value = hooks.preprocess(hooks.validate(item), arguments)
            hooks.cost(value, arguments)
            hooks.postprocess(hooks.predict([value], arguments)[0], arguments)
        except RequestError as error:
            if error.status >= 500:
                self._watchdog.end_unhealthy(error)
