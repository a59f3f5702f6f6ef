"""Publishes surehand's metrics on TorchServe's own Prometheus endpoint."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any

from surehand.core.engine.engine import Observer
from surehand.core.telemetry import Metric

_FLUSH_SECONDS = 0.5


class MetricsObserver(Observer):
    """Adds up metric values, and sends the totals to TorchServe twice a second.

    TorchServe parses and logs a line for every value sent, which is too slow to do for each
    request. A histogram therefore becomes two counters, `_sum` and `_count`.
    """

    def __init__(self, context: Any) -> None:
        cache = getattr(context, "metrics", None)
        # Multi Model Server has neither this method nor a metrics endpoint.
        self._cache: Any = cache if hasattr(cache, "add_metric_to_cache") else None
        self._model = context.model_name
        self._lock = threading.Lock()
        self._is_due = False
        self._totals: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        self._series: dict[str, Any] = {}

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        if self._cache is None:
            return
        with self._lock:
            if not self._is_due:
                self._is_due = True
                timer = threading.Timer(_FLUSH_SECONDS, self._flush_when_due)
                timer.daemon = True
                timer.start()
            if metric.buckets:
                self._totals[f"{metric.full_name}_sum", "", ""] += value
                self._totals[f"{metric.full_name}_count", "", ""] += 1
            else:
                self._totals[metric.full_name, metric.label, label] += value

    def _flush_when_due(self) -> None:
        self._is_due = False
        self.flush()

    def flush(self) -> None:
        """Send the totals now. Call this after a rare event, as a crash loses unsent totals."""
        with self._lock:
            totals, self._totals = self._totals, defaultdict(float)
            for (name, label_name, label), value in totals.items():
                if name not in self._series:
                    names = ["model", *filter(None, [label_name])]
                    self._series[name] = self._cache.add_metric_to_cache(name, "count", names)
                self._series[name].add_or_update(value, [self._model, *filter(None, [label])])
