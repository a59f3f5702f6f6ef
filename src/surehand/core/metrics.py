"""The metrics that a handler reports itself. A worker adds them up until its server takes them."""

from __future__ import annotations

import math
import os
import re
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar, copy_context
from itertools import accumulate
from typing import Any, Callable, NamedTuple, Union

from surehand.core import errors
from surehand.core.errors import quote
from surehand.core.logs import logger

MAX_SERIES = 1000
"""The most combinations of label values in one metric. Later ones share one more series."""
OVERFLOW = "overflow"
_MAX_METRICS = 200
_MAX_BUCKETS = 100
_MAX_LABEL_LENGTH = 128
_MAX_HANDLER_CODES = 100
_FLUSH_SECONDS = 0.5

_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]{0,199}")
# A lone surrogate would break every later scrape, and parsers disagree on control characters.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff]")
_SUFFIXES = {"counter": ["_total"], "gauge": [], "histogram": ["_bucket", "_sum", "_count"]}
_OWN_CODES = {"ok", *(each.code for each in vars(errors).values() if hasattr(each, "code"))}

Labels = tuple[str, ...]


class Definition(NamedTuple):
    kind: str
    name: str
    """A counter's name is without `_total`."""
    label_names: Labels
    buckets: tuple[float, ...]
    """A histogram's upper bounds, which end with infinity."""
    description: str


class SeriesUpdate(NamedTuple):
    """What has happened to one series since the server last took its values."""

    definition: Definition
    labels: Labels
    value: float
    """A gauge's value, a counter's increase, or the sum of a histogram's new values."""
    counts: list[int]
    """How many new values fell in each of a histogram's buckets."""

    def flatten(self) -> Iterator[tuple[str, dict[str, str], float]]:
        """Yield the name, labels and value of each line that Prometheus has for this series."""
        kind, name, label_names, buckets, _ = self.definition
        labels = dict(zip(label_names, self.labels))
        if kind != "histogram":
            yield name + "".join(_SUFFIXES[kind]), labels, self.value
            return
        for bound, count in zip(buckets, accumulate(self.counts)):
            text = "+Inf" if bound == math.inf else repr(bound)
            yield f"{name}_bucket", {**labels, "le": text}, count
        yield f"{name}_count", labels, sum(self.counts)
        yield f"{name}_sum", labels, self.value


class ClassicSample(NamedTuple):
    """One value of a custom metric that a classic handler has recorded."""

    name: str
    kind: str
    labels: dict[str, str]
    value: float


MetricSample = Union[SeriesUpdate, ClassicSample]

CLASSIC_SAMPLES: deque[ClassicSample] = deque(maxlen=100_000)
"""The values that this worker has not yet sent to the front end."""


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
                f"{list(named) or errors.counted(len(values), 'value')}. "
                "Give each a value, all in order or all by name."
            )
        labels = tuple(map(str, values))
        if labels in self.series:
            return labels
        labels = tuple(_UNSAFE.sub("\ufffd", each[:_MAX_LABEL_LENGTH]) for each in labels)
        # This may log, so it is outside the lock: a log handler may record a metric.
        labels = limit_series(self.definition, labels, self.series)
        with _lock:
            self.series.setdefault(labels, 0.0)
            self._unsent(labels)
        return labels

    def add(self, labels: Labels, amount: float) -> None:
        amount, buckets = self._check(labels, amount), self.definition.buckets
        if amount < 0 and not buckets:
            raise ValueError(f"The counter {self._name} cannot rise by {amount}. Use a Gauge.")
        with _lock:
            totals = self._unsent(labels)
            totals[-1] += amount
            if buckets:
                totals[bisect_left(buckets, amount)] += 1

    def move(self, labels: Labels, value: float, is_relative: bool) -> None:
        value = self._check(labels, value)
        with _lock:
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


def limit_series(definition: Definition, labels: Labels, known: Mapping[Labels, object]) -> Labels:
    """Return `labels`, or those of the overflow series if the metric has no room for them."""
    if labels in known or len(known) < MAX_SERIES:
        return labels
    overflow = (OVERFLOW,) * len(labels)
    if overflow not in known:
        logger.warning(
            'The metric %s has %d series, so new label values now count as "%s". '
            "Label it by something that has fewer values.",
            *(quote(definition.name), MAX_SERIES, OVERFLOW),
        )
    return overflow


class CodeLimit:
    """Bounds the `code` label of one model's requests, since a handler may invent any code."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def label(self, code: str) -> str:
        if code in _OWN_CODES or code in self._seen:
            return code
        if len(self._seen) >= _MAX_HANDLER_CODES:
            code = OVERFLOW
            if code not in self._seen:
                logger.warning(
                    'The handler has used %d error codes, so new ones now count as "%s" in '
                    "surehand_requests_total. Put what varies in the error's message.",
                    *(_MAX_HANDLER_CODES, OVERFLOW),
                )
        self._seen.add(code)
        return code


def declare(
    kind: str, name: str, description: str, label_names: Iterable[str], buckets: Iterable[float]
) -> Family:
    """Declaring the same metric again returns the first, as a file may be imported twice."""
    _check_name("a metric", name)
    name = name.removesuffix("_total") if kind == "counter" else name
    _check_name("a metric", name)
    if f"{name}_".startswith("surehand_"):
        raise ValueError(f'Rename the metric {quote(name)}: "surehand_" is for surehand\'s own.')
    if not isinstance(description, str) or isinstance(label_names, str):
        raise TypeError(
            "A metric takes a name, a description and a list of label names, such as "
            f'{kind.title()}({quote(name)}, "What it measures.", ["plan"]).'
        )
    bounds = _check_buckets(name, buckets) if kind == "histogram" else ()
    labels = _check_label_names(name, tuple(label_names))
    definition = Definition(kind, name, labels, bounds, _UNSAFE.sub(" ", description))
    with _lock:
        family = _families.get(name)
        if family and family.definition[:-1] == definition[:-1]:
            return family
        _check_room(definition)
        family = _families[name] = Family(definition)
        if not labels:
            family.select((), {})
        return family


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{quote(name)} cannot name {what}. "
            "Use up to 200 ASCII letters, digits and underscores, and start with a letter."
        )


def _check_label_names(name: str, labels: Labels) -> Labels:
    for label in labels:
        _check_name(f"a label of {quote(name)}", label)
        if label in ("model", "le"):
            raise ValueError(f'Rename the label "{label}" of {quote(name)}: surehand sets it.')
        if labels.count(label) > 1:
            raise ValueError(f'The metric {quote(name)} has the label "{label}" twice. Remove one.')
    return labels


def _check_buckets(name: str, buckets: Iterable[float]) -> tuple[float, ...]:
    bounds = [bound for bound in map(float, buckets) if bound != math.inf]
    is_rising = bounds == sorted(set(bounds)) and all(map(math.isfinite, bounds))
    if not is_rising or not 0 < len(bounds) <= _MAX_BUCKETS:
        raise ValueError(
            f"The buckets of {quote(name)} must be 1 to {_MAX_BUCKETS} rising numbers, "
            "such as [0.1, 1, 10]."
        )
    return (*bounds, math.inf)


def _check_room(new: Definition) -> None:
    for old in (family.definition for family in _families.values()):
        if _published_names(old) & _published_names(new):
            buckets = f" and the buckets {list(old.buckets[:-1])}" if old.buckets else ""
            raise ValueError(
                f"The {new.kind} {quote(new.name)} clashes with the {old.kind} {quote(old.name)}, "
                f"which has the labels {list(old.label_names)}{buckets}. Rename one of them."
            )
    if len(_families) >= _MAX_METRICS:
        raise ValueError(
            f"There are {_MAX_METRICS} metrics already, so there is no room for {quote(new.name)}. "
            "Put what varies in a label, and not in the name."
        )


def _published_names(definition: Definition) -> set[str]:
    return {definition.name + suffix for suffix in ("", *_SUFFIXES[definition.kind])}


class FlushTimer:
    """Calls `flush` on a thread of its own, half a second after the first of many `start`s."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._context = copy_context()
        self._is_due = False

    def start(self) -> None:
        if not self._is_due:
            self._is_due = True
            timer = threading.Timer(_FLUSH_SECONDS, self._run)
            timer.daemon = True
            timer.start()

    def _run(self) -> None:
        self._is_due = False
        self._context.copy().run(self._flush)


class _Recorder:
    def __init__(self) -> None:
        self.unsent: dict[tuple[Family, Labels], list[Any]] = {}
        """For each series that has changed, the count in each bucket, and then the sum."""
        self.timer: FlushTimer | None = None


_lock = threading.RLock()  # A `__del__` or a signal handler may record while its thread holds it.
_families: dict[str, Family] = {}
_shared = _Recorder()
_recorder = ContextVar("recorder", default=_shared)


def record_separately() -> None:
    """Keep the values of this thread and its tasks apart from other models' in the process."""
    _recorder.set(_Recorder())


def flush_with(timer: FlushTimer | None) -> None:
    """Start `timer` whenever there are values to take, even if no request is running."""
    with _lock:
        for recorder in (_shared, _recorder.get()):
            recorder.timer = timer
            if timer and recorder.unsent:
                timer.start()


def take_updates() -> list[SeriesUpdate]:
    """Remove and return what `surehand.metrics` has recorded since the last call."""
    updates = []
    for recorder in (_shared, _recorder.get()):
        if not recorder.unsent:
            continue
        with _lock:
            unsent, recorder.unsent = recorder.unsent, {}
        for (family, labels), (*counts, total) in unsent.items():
            value = family.series[labels] if family.definition.kind == "gauge" else total
            updates.append(SeriesUpdate(family.definition, labels, value, counts))
    return updates


def take_samples() -> list[MetricSample]:
    """Remove and return what a handler of either kind has recorded since the last call."""
    return [*take_updates(), *(CLASSIC_SAMPLES.popleft() for _ in range(len(CLASSIC_SAMPLES)))]


def _after_fork() -> None:
    """Another thread may have held the lock, and a child must not write to its parent's server."""
    global _lock
    _lock = threading.RLock()
    _shared.timer = _recorder.get().timer = None


os.register_at_fork(after_in_child=_after_fork)
