"""What a sample proves about how often two models' answers agree."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surehand.core.engine.agreement import agree, labels_vary_among

_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Agreement:
    misses: int
    count: int
    unit: str = "items"

    @classmethod
    def between(cls, expected: Sequence[Any], got: Sequence[Any]) -> Agreement:
        labels_vary = labels_vary_among(expected)
        hits = sum(agree(*pair, labels_vary) for pair in zip(expected, got))
        return cls(len(expected) - hits, len(expected))

    def reaches(self, wanted: float) -> bool:
        return self.misses <= (1 - wanted) * self.count + 1e-9

    @property
    def least(self) -> float:
        return self.least_among(1)

    def least_among(self, rivals: int) -> float:
        """The lower bound on the true agreement, at 95% confidence (Clopper and Pearson).

        The best of several candidates on the same items may have been lucky, so the bound is
        corrected for their number (Bonferroni).
        """
        low, high = 0.0, 1.0
        for _ in range(30):
            share = (low + high) / 2
            low, high = (
                (share, high) if self._chance_at(share) < _SIGNIFICANCE / rivals else (low, share)
            )
        return low

    def _chance_at(self, share: float) -> float:
        """The probability of this few misses, if the true agreement is `share`."""
        count = self.count
        return sum(
            math.exp(
                math.lgamma(count + 1)
                - math.lgamma(misses + 1)
                - math.lgamma(count - misses + 1)
                + misses * math.log1p(-share)
                + (count - misses) * math.log(share)
            )
            for misses in range(self.misses + 1)
        )

    def __str__(self) -> str:
        return f"{1 - self.misses / self.count:.2%} of {self.count:,}"


def items_to_show(wanted: float) -> int | None:
    """How many items, all agreeing, prove this agreement. No number proves 100%."""
    return math.ceil(math.log(_SIGNIFICANCE) / math.log(wanted)) if wanted < 1 else None
