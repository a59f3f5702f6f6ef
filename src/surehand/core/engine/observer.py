"""What the engine tells its host as it works."""

from __future__ import annotations

import time
from collections.abc import Sequence

from surehand.core.engine.job import Job
from surehand.core.engine.scheduler import QueuedItem
from surehand.core.telemetry.metrics import Metric


class Observer:
    """A host overrides what it has a use for."""

    def entering_hook(self, job: Job, index: int) -> None:
        """The handler is about to get this one item."""

    def entering_predict(self, chunk: Sequence[QueuedItem]) -> None:
        """The handler is about to get these."""

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        """Take one measurement."""


def measure_chunk(observer: Observer, chunk: Sequence[QueuedItem], started: float) -> None:
    seconds = time.monotonic() - started
    for task in {entry.task for entry in chunk}:
        stats = task.job.stats
        stats.started = stats.started or started
        stats.model_seconds += seconds
    used = sum(entry.minus_cost for entry in chunk) / (len(chunk) * chunk[0].minus_cost)
    observer.measure(Metric.MODEL_SECONDS, seconds)
    observer.measure(Metric.CHUNK_ITEMS, len(chunk))
    observer.measure(Metric.PADDING_SHARE, max(0.0, round(1 - used, 6)))
