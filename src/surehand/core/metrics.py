"""The metrics that a handler reports itself."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple


class MetricSample(NamedTuple):
    """One value of a custom metric that a classic handler has recorded."""

    name: str
    kind: str
    labels: dict[str, str]
    value: float


OWN_SAMPLES: deque[MetricSample] = deque(maxlen=100_000)
"""The custom metric values that this worker has not yet sent to the front end."""


def take_samples() -> list[MetricSample]:
    """Remove and return what the handler has recorded since the last call."""
    return [OWN_SAMPLES.popleft() for _ in range(len(OWN_SAMPLES))]
