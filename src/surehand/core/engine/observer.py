"""How a host learns what the engine is doing."""

from __future__ import annotations

from collections.abc import Sequence

from surehand.core.engine.scheduler import Job, QueuedItem
from surehand.core.telemetry import Metric


class Observer:
    """Receives the engine's events. A server overrides the methods that it needs."""

    def before_hook(self, job: Job, index: int) -> None:
        """Called before one item is validated, preprocessed or postprocessed."""

    def before_predict(self, chunk: Sequence[QueuedItem]) -> None:
        """Called before `predict` runs on a chunk."""

    def before_async_step(self, job: Job, index: int) -> None:
        """Called on the event loop's thread, before an async hook runs up to its next await."""

    def after_async_step(self) -> None:
        """Called on the event loop's thread."""

    def wake(self) -> None:
        """Called on the event loop's thread, when `has_work` may have become true."""

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        """Record one value of a metric."""
