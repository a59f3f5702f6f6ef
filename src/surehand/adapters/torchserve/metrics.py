"""Publishes metrics on TorchServe's own Prometheus endpoint, or in Multi Model Server's log."""

from __future__ import annotations

import functools
import re
import sys
import threading
import urllib.parse
from collections import defaultdict
from importlib import import_module
from typing import Any

from surehand.adapters.mms import is_mms
from surehand.core.engine.observer import Observer
from surehand.core.logs import logger
from surehand.core.metrics.flush_timer import FlushTimer
from surehand.core.metrics.limits import CodeLimit
from surehand.core.metrics.recording import flush_with, take_updates
from surehand.core.telemetry import Metric

# Both servers parse `NAME.UNIT:VALUE|#LABEL:VALUE,LABEL:VALUE|...` from the worker's output.
_SYNTAX = re.compile(r"[%,:|\n\x85\u2028\u2029]")
_LARGEST = sys.float_info.max


class MetricsObserver(Observer):
    """Adds up metric values, and sends the totals to the server twice a second.

    The server parses and logs a line for every value sent, which is too slow to do for each
    request. So surehand's histograms become two counters, `_sum` and `_count`, and a handler's
    also have a counter for their buckets.
    """

    def __init__(self, context: Any) -> None:
        cache = getattr(context, "metrics", None)
        # Multi Model Server has neither this method nor a metrics endpoint.
        self._cache: Any = cache if hasattr(cache, "add_metric_to_cache") else None
        self._is_mms = is_mms(context)
        self._model = context.model_name
        self._lock = threading.Lock()
        self._timer = FlushTimer(self.flush)
        self._codes = CodeLimit()
        self._totals: defaultdict[tuple[str, str, str], float] = defaultdict(float)
        self._series: dict[str, Any] = {}
        if self._cache is not None or self._is_mms:
            flush_with(self._timer)

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        if self._cache is None:
            return
        with self._lock:
            self._timer.start()
            if metric is Metric.REQUESTS_TOTAL:
                label = self._codes.label(label)
            if metric.buckets:
                self._totals[f"{metric.full_name}_sum", "", ""] += value
                self._totals[f"{metric.full_name}_count", "", ""] += 1
            else:
                self._totals[metric.full_name, metric.label, label] += value

    def flush(self) -> None:
        """Send the totals now. Call this after a rare event, as a crash loses unsent totals."""
        with self._lock:
            totals, self._totals = self._totals, defaultdict(float)
            for (name, label_name, label), value in totals.items():
                self._send(name, {label_name: label} if label_name else {}, value, is_gauge=False)
            for update in take_updates():
                for name, labels, value in update.flatten():
                    self._send(name, labels, value, update.definition.kind == "gauge")

    def _send(self, name: str, labels: dict[str, str], value: float, is_gauge: bool) -> None:
        # TorchServe adds a label `Hostname` itself.
        names = ["model", *("exported_Hostname" if key == "Hostname" else key for key in labels)]
        texts = [_escape(text) for text in (self._model, *labels.values())]
        if abs(value) >= 1e16:  # The servers' pattern for a number has no room for "e+16".
            value = int(max(-_LARGEST, min(value, _LARGEST)))
        unit = "value" if is_gauge else "count"
        if self._is_mms:
            dimensions = list(map(import_module("mms.metrics.dimension").Dimension, names, texts))
            line = import_module("mms.metrics.metric").Metric(name, value, unit, dimensions)
            import_module("mms.service").emit_metrics([line])
        elif value < 0 and not is_gauge:
            _warn_of_falling_sum(name)
        elif self._cache is not None:
            if name not in self._series:
                kinds = import_module("ts.metrics.metric_type_enum").MetricTypes
                kind = kinds.GAUGE if is_gauge else kinds.COUNTER
                self._series[name] = self._cache.add_metric_to_cache(name, unit, names, kind)
                # TorchServe registers a name at its first value, with no lock. If two workers send
                # theirs together, it may drop one, so that value is one that does not matter.
                self._series[name].add_or_update(value if is_gauge else 0, texts)
            self._series[name].add_or_update(value, texts)


def _escape(text: str) -> str:
    """Percent-encode what the server would take for syntax. It drops a line with an empty value."""
    return _SYNTAX.sub(lambda match: urllib.parse.quote(match[0]), text) or "(empty)"


@functools.cache
def _warn_of_falling_sum(name: str) -> None:
    logger.warning("%s is too high, as TorchServe cannot lower a sum. Use the buckets.", name)
