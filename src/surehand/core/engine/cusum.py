"""A test that can run for ever, and notices when agreement has fallen below a given level."""

from __future__ import annotations

import math

ITEMS_PER_FALSE_ALARM = 1_000_000
_ODDS_RATIO = 3
# A repeated item counts again once the audit has forgotten it, which alone must stay under this.
_LEAST_MISS_RATE = 1e-4


class Cusum:
    """Page's cumulative sum test, for the rate of misses among independent items.

    It adds up the log-likelihood ratio of "the odds of a miss are three times those allowed"
    against "they are as allowed". The sum never falls below zero, so months of good items do not
    delay the alarm. While the agreement is at the wanted level or above, the mean number of items
    before an alarm is at least `ITEMS_PER_FALSE_ALARM` (Lorden's bound).
    """

    def __init__(self, wanted: float) -> None:
        """`wanted` is a share, such as 0.995."""
        allowed = max(1 - wanted, _LEAST_MISS_RATE)
        self._per_item = math.log1p((_ODDS_RATIO - 1) * allowed)
        self._sum = 0.0
        self.items = 0
        """How many items there have been since the sum was last zero."""
        self.misses = 0
        """How many of those were misses."""

    @property
    def has_alarm(self) -> bool:
        return self._sum >= math.log(ITEMS_PER_FALSE_ALARM)

    @property
    def is_suspicious(self) -> bool:
        """Whether the sum is a quarter of the way to the alarm, as is rare in good traffic."""
        return self._sum >= math.log(ITEMS_PER_FALSE_ALARM) / 4

    def add(self, is_miss: bool) -> None:
        self._sum += (math.log(_ODDS_RATIO) if is_miss else 0) - self._per_item
        self.items += 1
        self.misses += is_miss
        if self._sum <= 0:
            self._sum, self.items, self.misses = 0.0, 0, 0
