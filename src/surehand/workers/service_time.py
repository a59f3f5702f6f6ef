"""How long an item takes when a worker is as busy as it can be."""

from __future__ import annotations


class ServiceTimeEstimator:
    def __init__(self, chunk_items: int) -> None:
        self.seconds_per_item = 0.0
        self._chunk_items = chunk_items
        self._seconds = 0.0
        self._lone_seconds = 0.0

    def note_step(self, seconds: float, answered: int, left_work_waiting: bool) -> None:
        self._seconds += seconds
        if not answered:
            self._seconds *= left_work_waiting
            return
        seconds, self._seconds = self._seconds, 0.0
        if left_work_waiting:
            sample = seconds / answered
        else:
            # A fuller chunk may take no longer, as on a GPU. Count only growth that was seen.
            self._lone_seconds = seconds if answered == 1 else self._lone_seconds
            sample = max(seconds / self._chunk_items, (seconds - self._lone_seconds) / answered)
        # Quick to rise, since work that is let in by mistake makes its callers wait in vain.
        self.seconds_per_item = max(sample, (sample + self.seconds_per_item) / 2)
