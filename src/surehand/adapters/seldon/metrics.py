"""Publishes a handler's metrics on the Prometheus endpoint of Seldon's wrapper."""

from __future__ import annotations

import copy
import threading
from collections import defaultdict
from importlib import import_module
from typing import Any

from surehand.core.metrics.recording import take_updates


class MetricsPublisher:
    """Writes to Seldon's store directly.

    Seldon's usual way is `meta.metrics` in a reply. That would show the values to a caller, and
    lose them when the request fails.
    """

    def __init__(self, store: Any, model: str, worker: str) -> None:
        # Every request thread reads and rewrites the entry of its process without a lock, which
        # would undo some of our updates. So this copy has an entry of its own.
        self._store = copy.copy(store)
        self._store.worker_id_func = lambda: worker
        self._model = model
        self._taken = {"method", "worker_id", *import_module("seldon_core.metrics").DEFAULT_LABELS}
        self._lock = threading.Lock()
        self._histograms: defaultdict[object, float] = defaultdict(float)

    def flush(self) -> None:
        with self._lock:
            values = [
                self._convert(update.definition.kind, *line)
                for update in take_updates()
                for line in update.flatten()
            ]
            self._store.update(values, "predict")

    def _convert(self, kind: str, name: str, labels: dict[str, str], value: float) -> Any:
        # Seldon's histograms have fixed buckets, and it renames a counter to NAME_total. So each
        # line of a histogram is a gauge that holds this worker's total.
        if kind == "histogram":
            key = (name, *labels.values())
            value = self._histograms[key] = self._histograms[key] + value
        tags = {f"exported_{key}" if key in self._taken else key: labels[key] for key in labels}
        return {
            "type": "COUNTER" if kind == "counter" else "GAUGE",
            "key": name,
            "value": value,
            "tags": {"model": self._model, **tags},
        }
