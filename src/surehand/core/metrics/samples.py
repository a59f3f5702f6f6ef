"""The values that a worker sends to its server."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, Union

SUFFIXES = {"counter": ["_total"], "gauge": [], "histogram": ["_bucket", "_sum", "_count"]}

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
            yield name + "".join(SUFFIXES[kind]), labels, self.value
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
