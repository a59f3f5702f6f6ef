"""A classic handler's `context.metrics`.

TorchServe's class logs each value for its Java front end to parse, and has no hook for collecting
them. So this subclass replaces each metric's `add_or_update`.
"""

from __future__ import annotations

import socket
from functools import partial
from pathlib import Path
from typing import Any

import ts
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl

from surehand.core.metrics.recording import CLASSIC_SAMPLES
from surehand.core.metrics.samples import ClassicSample

_HOST = ("Hostname", socket.gethostname())
_MAX_LABEL_LENGTH = 256


class ContextMetrics(MetricsCacheYamlImpl):  # type: ignore[misc]
    def __init__(self, model: str, declared_in: Path | None) -> None:
        super().__init__(str(declared_in or Path(ts.__file__).parent / "configs/metrics.yaml"))
        self.initialize_cache()
        self.model_name = model
        self.request_ids = "load"  # Without one, a value would get no ModelName.

    def add_metric_to_cache(self, *arguments: Any, **named: Any) -> Any:
        metric = super().add_metric_to_cache(*arguments, **named)
        metric.add_or_update = partial(_record, metric, metric.add_or_update)
        return metric


def _label(value: object) -> str:
    """A label may come from a request, and one lone surrogate would break every later scrape."""
    return str(value)[:_MAX_LABEL_LENGTH].encode(errors="replace").decode()


def _record(
    metric: Any, log_invalid: Any, value: Any, dimension_values: Any = (), request_id: str = ""
) -> None:
    kind, names = metric.metric_type.value, metric.dimension_names
    if len(dimension_values or ()) != len(names) or (kind == "counter" and value < 0):
        log_invalid(value, dimension_values, request_id)
        return
    labels = dict([*zip(map(_label, names), map(_label, dimension_values or ())), _HOST])
    try:
        CLASSIC_SAMPLES.append(
            ClassicSample(_label(metric.metric_name), kind, labels, float(value))
        )
    except (TypeError, ValueError):
        log_invalid(value, dimension_values, request_id)
