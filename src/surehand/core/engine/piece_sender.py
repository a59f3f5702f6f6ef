"""Pieces that a handler sends from inside a call, as a classic handler does.

They reach the caller by the same path as the pieces that a step returns.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import Any

from surehand.core.engine.observer import Observer
from surehand.core.engine.scheduler import QueuedItem
from surehand.core.engine.watchdog import Watchdog


class PieceSender:
    """A row is an index into the items of the running `predict` or step.

    Any one thread at a time may use it, for as long as that call runs.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._items: Sequence[QueuedItem] = ()
        self._watchdog = watchdog
        self._observer = Observer()

    def begin(self, items: Sequence[QueuedItem], observer: Observer) -> None:
        self._items, self._observer = items, observer

    def end(self) -> None:
        """Let go of the call's items, and of the host, which refers back to the handler."""
        self._items, self._observer = (), Observer()

    def is_streamed(self, row: int) -> bool:
        return self._items[row].progress.job.streams

    def send(self, pieces: Iterable[tuple[int, Any]]) -> None:
        """Pass on pieces of streamed rows. While any caller waits, this restarts the watchdog."""
        now = time.monotonic()
        for row, piece in pieces:
            item = self._items[row]
            item.send(piece)
            item.progress.job.stats.started = item.progress.job.stats.started or now
        self._observer.pieces_sent()
        if any(item.progress.job.deadline > now for item in self._items):
            self._watchdog.begin_call()
            self._observer.call_progressed()


@singledispatch
def connect_sender(handler: Any, sender: PieceSender) -> bool:
    """Give the sender to a handler that has a use for it, and return whether it has."""
    return False
