"""How large a chunk may be."""

from __future__ import annotations

import math

_CLEAN_CHUNKS_PER_RISE = 16
_RISE = 1.25
# Items are sorted this many chunks at a time: enough to leave little padding, and few enough
# that a request of any size holds a bounded number of preprocessed items.
_CHUNKS_PER_WINDOW = 32


class Budget:
    """A chunk's load is its items times its largest cost, since all are padded to that."""

    def __init__(self, max_items: int, max_load: float | None, costs_vary: bool) -> None:
        self._max_items = max_items
        self._max_load = max_load or math.inf
        self._ceiling = math.inf
        self._clean_chunks = 0
        self.window_items = max_items * (_CHUNKS_PER_WINDOW if costs_vary else 1)
        self.window_cost = self._max_load * _CHUNKS_PER_WINDOW

    def capacity(self, largest_cost: float) -> int:
        """How many items fit beside and including one of this cost. One over budget runs alone."""
        load = min(self._max_load, self._ceiling)
        if largest_cost * self._max_items <= load:
            return self._max_items
        return max(1, int(load // largest_cost))

    def lower(self, failed_load: float) -> None:
        self._ceiling = min(self._ceiling, failed_load / 2)
        self._clean_chunks = 0

    def restore(self) -> None:
        self._ceiling = math.inf

    def note_success(self) -> None:
        self._clean_chunks += 1
        if self._clean_chunks % _CLEAN_CHUNKS_PER_RISE == 0:
            self._ceiling *= _RISE
