"""The Prometheus series behind /metrics: surehand's own, and those that handlers report."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from prometheus_client import REGISTRY, Counter, Gauge, Histogram, metrics_core
from prometheus_client.registry import Collector

from surehand.core.errors import RequestError, quote
from surehand.core.logs import logger
from surehand.core.metrics.limits import CodeLimit, limit_series
from surehand.core.metrics.samples import (
    ClassicSample,
    Definition,
    Labels,
    MetricSample,
    SeriesUpdate,
)
from surehand.core.telemetry import Metric, RequestStats
from surehand.workers.pool import PoolMetrics, WorkerPool

MAX_CLASSIC_SERIES = 10_000  # A handler that labels by request would otherwise fill the memory.

_GAUGES: dict[str, tuple[str, Callable[[WorkerPool], float]]] = {
    "queue_items": (
        "Items that were accepted and are not answered yet",
        lambda pool: pool.admission.items,
    ),
    "queue_bytes": ("The bytes of the requests that are open", lambda pool: pool.admission.bytes),
    "workers_ready": ("Workers that have loaded and warmed up", lambda pool: len(pool.workers)),
}

# Prometheus cannot see the rise of a series that starts at 1, so these start at 0.
_RARE_EVENTS = [
    (Metric.LOADS_TOTAL, "failed"),
    (Metric.MEMORY_BACKOFFS_TOTAL, ""),
    *(
        (Metric.RESTARTS_TOTAL, cause)
        for cause in ("crash", "hang", "stall", "killed", "cuda", "broken")
    ),
]

_collectors: dict[str, _HandlerCollector] = {}
_code_limits: defaultdict[str, CodeLimit] = defaultdict(CodeLimit)
_classic_families: dict[str, Any] = {}
_classic_labels: dict[str, list[str]] = {}
_classic_series: dict[tuple[Any, ...], Any] = {}
_series_by_model: defaultdict[str, set[tuple[Any, tuple[str, ...]]]] = defaultdict(set)


class PrometheusMetrics(PoolMetrics):
    def __init__(self, model: str) -> None:
        self.relabel(model)

    def relabel(self, model: str) -> None:
        """Count under this `model` label from now on."""
        self._model = model
        self._codes = _code_limits[model]
        self._updaters: dict[tuple[Metric, str], Callable[[float], None]] = {}
        for metric, label in _RARE_EVENTS if model else ():
            self.measure(metric, 0, label)

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        if update := self._updaters.get((metric, label)):
            update(value)
            return
        if metric is Metric.REQUESTS_TOTAL:
            label = self._codes.label(label)
        if (metric, label) not in self._updaters:
            series = _series(_family(metric), self._model, *filter(None, [label]))
            self._updaters[metric, label] = series.observe if metric.buckets else series.inc
        self._updaters[metric, label](value)

    def record(self, sample: MetricSample) -> None:
        if isinstance(sample, ClassicSample):
            _record_classic(sample)
            return
        kind, name = sample.definition[:2]
        collector = _collectors.get(name)
        if collector and collector.kind != kind and collector.models() == {self._model}:
            REGISTRY.unregister(_collectors.pop(name))  # A new version has changed the kind.
        try:
            if name not in _collectors or _collectors[name].kind != kind:
                collector = _HandlerCollector(sample.definition)
                REGISTRY.register(collector)
                _collectors[name] = collector
        except ValueError:
            _warn_once(name, f"Rename this {kind} of {self._model}: another metric has its name.")
        else:
            _collectors[name].add(self._model, sample)


class _HandlerCollector(Collector):
    """One name from `surehand.metrics`. Each model may give it labels and buckets of its own."""

    def __init__(self, first: Definition) -> None:
        self.kind = first.kind
        self._first = first
        self._totals: dict[str, tuple[Definition, dict[Labels, SeriesUpdate]]] = {}

    def models(self) -> set[str]:
        return set(self._totals)

    def forget(self, model: str) -> None:
        self._totals.pop(model, None)

    def add(self, model: str, update: SeriesUpdate) -> None:
        definition, labels, value, counts = update
        # A new version of the model continues the old one's series, unless their shape differs.
        if model not in self._totals or self._totals[model][0][:-1] != definition[:-1]:
            self._totals[model] = definition, {}
        series = self._totals[model][1]
        # Each worker keeps to the limit, but several workers and their replacements could pass it.
        labels = limit_series(definition, labels, series)
        if self.kind != "gauge" and (old := series.get(labels)):
            value, counts = (
                old.value + value,
                [a + b for a, b in zip(old.counts, counts, strict=True)],
            )
        series[labels] = SeriesUpdate(definition, labels, value, counts)

    def collect(self) -> Iterator[metrics_core.Metric]:
        family = metrics_core.Metric(self._first.name, self._first.description, self.kind)
        for model, (_, series) in list(self._totals.items()):
            for total in list(series.values()):
                for name, labels, value in total.flatten():
                    family.add_sample(name, {"model": model, **labels}, value)
        yield family


_NO_MODEL = PrometheusMetrics("")


def count_unrouted(stats: RequestStats, error: RequestError, **log_fields: str) -> None:
    """Log and count a request that was refused before it reached a model."""
    stats.end("", error, _NO_MODEL.measure, **log_fields)


def export_gauges(pool: WorkerPool) -> None:
    """Each scrape reads this pool from now on, in place of any earlier one of its label."""
    for name, (_, read) in _GAUGES.items():
        _series(_gauge(name), pool.label).set_function(functools.partial(read, pool))


def forget(model: str) -> None:
    """Remove every series that has this `model` label."""
    for family, labels in _series_by_model.pop(model, ()):
        family.remove(*labels)
    _code_limits.pop(model, None)
    for name, collector in list(_collectors.items()):
        collector.forget(model)
        if not collector.models():
            REGISTRY.unregister(_collectors.pop(name))


def forget_classic(name: str) -> None:
    """Remove every series that a classic handler reported under this ModelName."""
    for key in [key for key in _classic_series if ("ModelName", name) in key]:
        del _classic_series[key]
        family, labels = _classic_families[key[0]], dict(key[2:])
        with suppress(KeyError):  # The same labels may have come in another order too.
            family.remove(*(labels[each] for each in _classic_labels[key[0]]))


def _series(family: Any, model: str, *labels: str) -> Any:
    _series_by_model[model].add((family, (model, *labels)))
    return family.labels(model, *labels)


@functools.cache
def _family(metric: Metric) -> Any:
    if metric.buckets:
        return Histogram(metric.full_name, metric.meaning, ["model"], buckets=metric.buckets)
    return Counter(metric.full_name, metric.meaning, ["model", *filter(None, [metric.label])])


@functools.cache
def _gauge(name: str) -> Gauge:
    return Gauge(f"surehand_{name}", _GAUGES[name][0], ["model"])


def _record_classic(sample: ClassicSample) -> None:
    """A classic handler's metric keeps the name and labels that TorchServe would give it."""
    key = (sample.name, sample.kind, *sample.labels.items())
    try:
        if key not in _classic_series:
            _classic_series[key] = _new_classic_series(sample)
        method = {"counter": "inc", "histogram": "observe"}.get(sample.kind, "set")
        getattr(_classic_series[key], method)(sample.value)
    except (ValueError, AttributeError) as error:
        _warn_once(sample.name, str(error)[:100])


def _new_classic_series(sample: ClassicSample) -> Any:
    if len(_classic_series) >= MAX_CLASSIC_SERIES:
        raise ValueError(
            f"There are {MAX_CLASSIC_SERIES:,} series already. Use fewer dimension values."
        )
    if sample.name not in _classic_families:
        # A counter is exported as a gauge, since prometheus_client would rename it to NAME_total.
        kind = Histogram if sample.kind == "histogram" else Gauge
        family = kind(sample.name, "Reported by a handler", list(sample.labels))
        _classic_families[sample.name], _classic_labels[sample.name] = family, list(sample.labels)
    return _classic_families[sample.name].labels(**sample.labels)


@functools.lru_cache(maxsize=256)
def _warn_once(name: str, why: str) -> None:
    logger.warning("Dropping values of the metric %s. %s", quote(name), why)
