"""The metrics that classic handlers report, under the names and labels that TorchServe gives."""

from __future__ import annotations

import functools
from typing import Any

from prometheus_client import Gauge, Histogram

from surehand.core.errors import quote
from surehand.core.logs import logger
from surehand.core.telemetry.metrics import Sample

MAX_SERIES = 10_000  # A handler that labels by request would otherwise fill the memory.

_families: dict[str, Any] = {}
_series: dict[object, Any] = {}


def record(sample: Sample) -> None:
    key = (sample.name, sample.kind, *sample.labels.items())
    try:
        series = _series.get(key) or _series.setdefault(key, _new_series(sample))
        take = {"counter": "inc", "histogram": "observe"}.get(sample.kind, "set")
        getattr(series, take)(sample.value)
    except (ValueError, AttributeError) as error:
        _warn_once(sample.name, str(error)[:100])


def _new_series(sample: Sample) -> Any:
    if len(_series) >= MAX_SERIES:
        raise ValueError(f"There are {MAX_SERIES:,} series already. Use fewer dimension values.")
    if sample.name not in _families:
        # A gauge for a counter too, since this library would rename a counter to NAME_total.
        kind = Histogram if sample.kind == "histogram" else Gauge
        _families[sample.name] = kind(sample.name, "Reported by a handler", list(sample.labels))
    return _families[sample.name].labels(**sample.labels)


@functools.lru_cache(maxsize=256)
def _warn_once(name: str, why: str) -> None:
    logger.warning("Dropping values of the metric %s. %s", quote(name), why)
