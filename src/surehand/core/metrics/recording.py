"""Adds up what a handler records, until its server takes the values."""

from __future__ import annotations

import math
import os
import re
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from surehand.core.errors import counted, quote
from surehand.core.metrics.flush_timer import FlushTimer
from surehand.core.metrics.limits import limit_series
from surehand.core.metrics.samples import (
    ClassicSample,
    Definition,
    Labels,
    MetricSample,
    SeriesUpdate,
)

_MAX_LABEL_LENGTH = 128
# A lone surrogate would break every later scrape, and parsers disagree on control characters.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff]")


class _Recorder:
    def __init__(self) -> None:
        self.unsent: dict[tuple[Family, Labels], list[Any]] = {}
        """For each series that has changed, the count in each bucket, and then the sum."""
        self.timer: FlushTimer | None = None


lock = threading.RLock()  # A `__del__` or a signal handler may record while its thread holds it.
_shared = _Recorder()
_recorder = ContextVar("recorder", default=_shared)
_is_stopped = ContextVar("is_stopped", default=False)
CLASSIC_SAMPLES: deque[ClassicSample] = deque(maxlen=100_000)
"""The values of a classic handler that this worker has not yet sent to the front end."""


class Family:
    """One metric and its series."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.series: dict[Labels, float] = {}
        """Every series so far. Only a gauge keeps its value here."""
        self._name = quote(definition.name)

    def select(self, values: tuple[object, ...], named: Mapping[str, object]) -> Labels:
        """Return the labels of the series for these values, and create it if it is new."""
        names = self.definition.label_names
        if named and not values and named.keys() == set(names):
            values = tuple(named[name] for name in names)
        elif named or len(values) != len(names):
            raise ValueError(
                f"The metric {self._name} has the labels {list(names)}, and got "
                f"{list(named) or counted(len(values), 'value')}. "
                "Give each a value, all in order or all by name."
            )
        labels = tuple(map(str, values))
        if labels in self.series:
            return labels
        labels = tuple(UNSAFE.sub("\ufffd", each[:_MAX_LABEL_LENGTH]) for each in labels)
        # This may log, so it is outside the lock: a log handler may record a metric.
        labels = limit_series(self.definition, labels, self.series)
        with lock:
            self.series.setdefault(labels, 0.0)
            self._unsent(labels)
        return labels

    def add(self, labels: Labels, amount: float) -> None:
        amount, buckets = self._check(labels, amount), self.definition.buckets
        if amount < 0 and not buckets:
            raise ValueError(f"The counter {self._name} cannot rise by {amount}. Use a Gauge.")
        with lock:
            totals = self._unsent(labels)
            totals[-1] += amount
            if buckets:
                totals[bisect_left(buckets, amount)] += 1

    def move(self, labels: Labels, value: float, is_relative: bool) -> None:
        value = self._check(labels, value)
        if _is_stopped.get():
            return
        with lock:
            self.series[labels] = self.series[labels] + value if is_relative else value
            self._unsent(labels)

    def _check(self, labels: Labels, value: float) -> float:
        if not labels and (names := self.definition.label_names):
            raise ValueError(f"The metric {self._name} has labels. Call .labels({names[0]}=...).")
        if not math.isfinite(value):
            raise ValueError(f"The metric {self._name} takes finite numbers, and got {value}.")
        return float(value)

    def _unsent(self, labels: Labels) -> list[Any]:
        recorder = _recorder.get()
        totals = recorder.unsent.get((self, labels))
        if totals is None:
            totals = recorder.unsent[self, labels] = [0] * len(self.definition.buckets) + [0.0]
            if recorder.timer:
                recorder.timer.start()
        return totals


def record_separately() -> None:
    """Keep the values of this thread and its tasks apart from other models' in the process."""
    _recorder.set(_Recorder())


def stop_recording() -> None:
    """Drop whatever is recorded in this context from now on."""
    record_separately()
    _is_stopped.set(True)  # A gauge's value is not in a recorder.


def _recorders() -> tuple[_Recorder, _Recorder]:
    """A thread that the handler starts has an empty context, so it records to the shared one."""
    return _shared, _recorder.get()


def flush_with(timer: FlushTimer | None) -> None:
    """Start `timer` whenever there are values to take, even if no request is running."""
    with lock:
        for recorder in _recorders():
            recorder.timer = timer
            if timer and recorder.unsent:
                timer.start()


def take_updates() -> list[SeriesUpdate]:
    """Remove and return what `surehand.metrics` has recorded since the last call."""
    updates = []
    for recorder in _recorders():
        if not recorder.unsent:
            continue
        with lock:
            unsent, recorder.unsent = recorder.unsent, {}
        for (family, labels), (*counts, total) in unsent.items():
            value = family.series[labels] if family.definition.kind == "gauge" else total
            updates.append(SeriesUpdate(family.definition, labels, value, counts))
    return updates


def take_samples() -> list[MetricSample]:
    """Remove and return what a handler of either kind has recorded since the last call."""
    samples: list[MetricSample] = [*take_updates()]
    for _ in range(len(CLASSIC_SAMPLES)):
        samples.append(CLASSIC_SAMPLES.popleft())
    return samples


def _after_fork() -> None:
    """Another thread may have held the lock, and a child must not write to its parent's server."""
    global lock
    lock = threading.RLock()
    flush_with(None)


os.register_at_fork(after_in_child=_after_fork)
