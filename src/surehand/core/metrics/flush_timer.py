"""Sends metrics some time after they change, so that many changes share one message."""

from __future__ import annotations

import threading
from contextvars import copy_context
from typing import Callable

_FLUSH_SECONDS = 0.5


class FlushTimer:
    """Calls `flush` on a thread of its own, half a second after the first of many `start`s."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._context = copy_context()
        self._is_due = False

    def start(self) -> None:
        if not self._is_due:
            self._is_due = True
            timer = threading.Timer(_FLUSH_SECONDS, self._run)
            timer.daemon = True
            timer.start()

    def _run(self) -> None:
        self._is_due = False
        self._context.copy().run(self._flush)
