"""The metrics, in the Prometheus registry that KServe serves at /metrics."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from surehand.core.telemetry.metrics import Metric

_GAUGES = {
    "queue_items": "Items that were accepted and are not answered yet",
    "queue_bytes": "The bytes of the requests that are open",
    "workers_ready": "Workers that have loaded and warmed up",
}


@functools.cache
def _family(metric: Metric) -> Any:
    if metric.buckets:
        return Histogram(metric.full_name, metric.meaning, ["model"], buckets=metric.buckets)
    return Counter(metric.full_name, metric.meaning, ["model", *filter(None, [metric.label])])


@functools.cache
def _gauge(name: str) -> Gauge:
    return Gauge(f"surehand_{name}", _GAUGES[name], ["model"])


class PrometheusMetrics:
    def __init__(self, model: str) -> None:
        self.model = model
        self._takers: dict[tuple[Metric, str], Callable[[float], None]] = {}

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        if (metric, label) not in self._takers:
            series = _family(metric).labels(self.model, *filter(None, [label]))
            self._takers[metric, label] = series.observe if metric.buckets else series.inc
        self._takers[metric, label](value)

    def show(self, **gauges: Callable[[], float]) -> None:
        """Each is read when Prometheus asks, in place of any earlier one for this model."""
        for name, read in gauges.items():
            _gauge(name).labels(self.model).set_function(read)


NO_MODEL = PrometheusMetrics("")
"""For requests that were refused before they reached one."""
