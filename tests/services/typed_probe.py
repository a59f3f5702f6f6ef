"""The probe, with a type for its items."""

from __future__ import annotations

from probe import Probe


class TypedProbe(Probe):
    def preprocess(self, item: str | int | float | bytes):
        return item
