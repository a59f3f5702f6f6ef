"""How a host learns what the engine is doing."""

from __future__ import annotations

import time
from collections.abc import Sequence

from surehand.core.engine.scheduler import Job, QueuedItem
from surehand.core.engine.spans import add_span
from surehand.core.errors import RequestError
from surehand.core.telemetry import Metric


class Observer:
    """Receives the engine's events. A server overrides the methods that it needs."""

    def before_hook(self, job: Job, index: int) -> None:
        """Called before a plain hook that takes one item, or one stream."""

    def before_predict(self, chunk: Sequence[QueuedItem]) -> None:
        """Called before `predict` runs on a chunk, or streams take a step."""

    def before_audit(self) -> None:
        """Called before the audit calls the handler, which is then working for no request."""

    def pieces_sent(self) -> None:
        """Called during a handler's call, on any thread, when it has added pieces to its jobs.

        The host sets the deadline of a job to 0 here if its caller has left.
        """

    def call_progressed(self) -> None:
        """Called after `pieces_sent`, if the call is not to count as hung."""

    def stream_answered(self, seconds: float) -> None:
        """Called with the share of the worker's time that a stream took."""

    def before_async_step(self, job: Job, index: int) -> None:
        """Called on the event loop's thread, before an async hook runs up to its next await."""

    def after_async_step(self) -> None:
        """Called on the event loop's thread."""

    def wake(self) -> None:
        """Called on the event loop's thread, when `has_work` may have become true."""

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        """Record one value of a metric."""


def measure_chunk(
    observer: Observer, chunk: Sequence[QueuedItem], started: float, error: RequestError | None
) -> None:
    seconds = time.monotonic() - started
    for progress in {item.progress for item in chunk}:
        stats = progress.job.stats
        stats.started = stats.started or started
        stats.model_seconds += seconds
        if stats.spans is not None:
            add_span(stats, "predict", started, len(chunk), error)
    largest = chunk[0].negative_cost
    is_even = chunk[-1].negative_cost == largest  # A chunk is sorted by cost.
    used = 1 if is_even else sum(item.negative_cost for item in chunk) / (len(chunk) * largest)
    observer.measure(Metric.MODEL_SECONDS, seconds)
    observer.measure(Metric.CHUNK_ITEMS, len(chunk))
    observer.measure(Metric.PADDING_SHARE, max(0.0, round(1 - used, 6)))
