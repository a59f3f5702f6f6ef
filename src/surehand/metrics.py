"""Counters, gauges and histograms for a handler, with the method names of prometheus_client.

The server that runs the handler publishes them, with the label `model` added.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from surehand.core.metrics.declaring import declare

__all__ = ["Counter", "Gauge", "Histogram"]

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)

_Self = TypeVar("_Self", bound="_Metric")


class _Metric:
    def __init__(
        self,
        kind: str,
        name: str,
        documentation: str,
        labelnames: Iterable[str],
        buckets: Iterable[float] = (),
    ) -> None:
        self._family = declare(kind, name, documentation, labelnames, buckets)
        self._labels: tuple[str, ...] = ()

    def labels(self: _Self, /, *values: object, **named: object) -> _Self:
        """Return the series that has these label values, given in order or by name."""
        series = object.__new__(type(self))
        series._family, series._labels = self._family, self._family.select(values, named)
        return series


class Counter(_Metric):
    """A total that only rises. It is published as `NAME_total`."""

    def __init__(self, name: str, documentation: str = "", labelnames: Iterable[str] = ()) -> None:
        super().__init__("counter", name, documentation, labelnames)

    def inc(self, amount: float = 1) -> None:
        self._family.add(self._labels, amount)


class Gauge(_Metric):
    """A value that rises and falls. With several workers, the one that changed it last is shown."""

    def __init__(self, name: str, documentation: str = "", labelnames: Iterable[str] = ()) -> None:
        super().__init__("gauge", name, documentation, labelnames)

    def set(self, value: float) -> None:
        self._family.move(self._labels, value, is_relative=False)

    def inc(self, amount: float = 1) -> None:
        self._family.move(self._labels, amount, is_relative=True)

    def dec(self, amount: float = 1) -> None:
        self.inc(-amount)


class Histogram(_Metric):
    """Counts values by size. `buckets` are upper bounds, and the default suits seconds."""

    def __init__(
        self,
        name: str,
        documentation: str = "",
        labelnames: Iterable[str] = (),
        *,
        buckets: Iterable[float] = _SECONDS,
    ) -> None:
        super().__init__("histogram", name, documentation, labelnames, buckets)

    def observe(self, amount: float) -> None:
        self._family.add(self._labels, amount)
