"""The Prometheus series behind /metrics: surehand's own, and those that classic handlers report."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from prometheus_client import Counter, Gauge, Histogram

from surehand.core.errors import RequestError, quote
from surehand.core.logs import logger
from surehand.core.metrics import MetricSample
from surehand.core.telemetry import Metric, RequestStats
from surehand.workers.pool import PoolMetrics, WorkerPool

MAX_HANDLER_SERIES = 10_000  # A handler that labels by request would otherwise fill the memory.

_GAUGES: dict[str, tuple[str, Callable[[WorkerPool], float]]] = {
    "queue_items": (
        "Items that were accepted and are not answered yet",
        lambda pool: pool.admission.items,
    ),
    "queue_bytes": ("The bytes of the requests that are open", lambda pool: pool.admission.bytes),
    "workers_ready": ("Workers that have loaded and warmed up", lambda pool: len(pool.workers)),
}

_handler_families: dict[str, Any] = {}
_handler_series: dict[object, Any] = {}


class PrometheusMetrics(PoolMetrics):
    def __init__(self, model: str) -> None:
        self._model = model
        self._updaters: dict[tuple[Metric, str], Callable[[float], None]] = {}

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        if (metric, label) not in self._updaters:
            series = _family(metric).labels(self._model, *filter(None, [label]))
            self._updaters[metric, label] = series.observe if metric.buckets else series.inc
        self._updaters[metric, label](value)

    def record(self, sample: MetricSample) -> None:
        """A handler's metric keeps the name and labels that TorchServe would give it."""
        key = (sample.name, sample.kind, *sample.labels.items())
        try:
            if key not in _handler_series:
                _handler_series[key] = _new_handler_series(sample)
            method = {"counter": "inc", "histogram": "observe"}.get(sample.kind, "set")
            getattr(_handler_series[key], method)(sample.value)
        except (ValueError, AttributeError) as error:
            _warn_once(sample.name, str(error)[:100])


_NO_MODEL = PrometheusMetrics("")


def count_unrouted(stats: RequestStats, error: RequestError, **log_fields: str) -> None:
    """Log and count a request that was refused before it reached a model."""
    stats.end("", error, _NO_MODEL.measure, **log_fields)


def export_gauges(pool: WorkerPool) -> None:
    """Each scrape reads this pool from now on, in place of any earlier one of its name."""
    for name, (_, read) in _GAUGES.items():
        _gauge(name).labels(pool.name).set_function(functools.partial(read, pool))


@functools.cache
def _family(metric: Metric) -> Any:
    if metric.buckets:
        return Histogram(metric.full_name, metric.meaning, ["model"], buckets=metric.buckets)
    return Counter(metric.full_name, metric.meaning, ["model", *filter(None, [metric.label])])


@functools.cache
def _gauge(name: str) -> Gauge:
    return Gauge(f"surehand_{name}", _GAUGES[name][0], ["model"])


def _new_handler_series(sample: MetricSample) -> Any:
    if len(_handler_series) >= MAX_HANDLER_SERIES:
        raise ValueError(
            f"There are {MAX_HANDLER_SERIES:,} series already. Use fewer dimension values."
        )
    if sample.name not in _handler_families:
        # A counter is exported as a gauge, since prometheus_client would rename it to NAME_total.
        kind = Histogram if sample.kind == "histogram" else Gauge
        family = kind(sample.name, "Reported by a handler", list(sample.labels))
        _handler_families[sample.name] = family
    return _handler_families[sample.name].labels(**sample.labels)


@functools.lru_cache(maxsize=256)
def _warn_once(name: str, why: str) -> None:
    logger.warning("Dropping values of the metric %s. %s", quote(name), why)
