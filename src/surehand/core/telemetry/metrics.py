"""Every metric, under the name that it has on each server."""

from __future__ import annotations

import enum
from collections import deque
from typing import NamedTuple, Protocol

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)
_ITEMS = tuple(2**power for power in range(11))
_SHARES = (0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)


class Metric(enum.Enum):
    """One with buckets is a distribution. Any other is a counter, which may have a label."""

    REQUESTS_TOTAL = "Requests that ended, by error code or ok", "code"
    LOADS_TOTAL = "Loads of the model in a worker", "outcome"
    RESTARTS_TOTAL = "Workers that were replaced", "cause"
    MEMORY_BACKOFFS_TOTAL = "Times that running out of memory lowered the chunk budget"
    REQUEST_SECONDS = "From a request's arrival to its answer", "", _SECONDS
    QUEUE_SECONDS = "From a request's arrival to its first chunk", "", _SECONDS
    MODEL_SECONDS = "One call of predict", "", _SECONDS
    CHUNK_ITEMS = "The items in one call of predict", "", _ITEMS
    PADDING_SHARE = "The share of a chunk's cost that is padding", "", _SHARES

    def __init__(self, meaning: str, label: str = "", buckets: tuple[float, ...] = ()) -> None:
        self.meaning = meaning
        self.label = label
        self.buckets = buckets

    @property
    def full_name(self) -> str:
        return f"surehand_{self.name.lower()}"


class Sample(NamedTuple):
    """One value of a metric that a handler has named itself."""

    name: str
    kind: str
    labels: dict[str, str]
    value: float


OWN_SAMPLES: deque[Sample] = deque(maxlen=100_000)
"""Those that this process has yet to pass on."""


class Measure(Protocol):
    """How a host takes one measurement."""

    def __call__(self, metric: Metric, value: float = 1, label: str = "", /) -> None: ...
