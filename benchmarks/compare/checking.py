"""Compare every answer with the library's own float32 answer."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

_SCORE_ROUNDING = 1e-3
_LEAST_COSINE = 0.9999
_LOGIT_ROUNDING = 1e-2
_AGREEING_COSINE, _AGREEING_ERROR = 0.99, 0.02  # As in `surehand tune`.
_LOSSY_FLOOR = 0.9  # A lower closeness than this is a fault, not rounding.
_ENOUGH_TO_TELL = 100


class WrongAnswer(Exception):
    pass


class _Comparison(NamedTuple):
    closeness: float
    """A cosine, 1 less a number's relative error, or 1 for an equal label."""
    agrees: bool
    is_exact: bool
    """Whether the answers differ by no more than float32's rounding."""


class Checker:
    """Requires float32 answers to match within rounding, and scores those of a lower precision."""

    def __init__(self, who: str, reference: dict[str, Any], is_lossy: bool) -> None:
        self._who = who
        self._reference = reference
        self._is_lossy = is_lossy
        self._by_item: dict[str, list[_Comparison]] = defaultdict(list)

    @property
    def items_checked(self) -> int:
        return len(self._by_item)

    @property
    def agreement(self) -> float:
        """The share of answers that agree. Each item counts once."""
        return self._mean("agrees")

    @property
    def closeness(self) -> float:
        return self._mean("closeness")

    def check(self, exchanges: Iterable[tuple[list[str], list[Any]]]) -> None:
        for items, answers in exchanges:
            if len(answers) != len(items):
                raise WrongAnswer(f"{self._who} gave {len(answers)} answers to {len(items)} items.")
            for item, answer in zip(items, answers):
                expected = self._reference[item]
                comparison = _compare(answer, expected)
                if not comparison.is_exact and not self._is_lossy:
                    raise WrongAnswer(
                        f"{self._who} answered {item[:60]!r} with {answer!s:.80}, "
                        f"not {expected!s:.80}."
                    )
                self._by_item[item].append(comparison)
        if self.items_checked >= _ENOUGH_TO_TELL and not self.closeness >= _LOSSY_FLOOR:
            raise WrongAnswer(f"{self._who} agrees with float32 only {self.closeness:.1%}.")

    def _mean(self, name: str) -> float:
        return statistics.fmean(
            statistics.fmean(getattr(each, name) for each in comparisons)
            for comparisons in self._by_item.values()
        )


def _compare(answer: Any, expected: Any) -> _Comparison:
    if isinstance(expected, dict):
        is_same = answer["label"] == expected["label"]
        is_near = abs(answer["score"] - expected["score"]) <= _SCORE_ROUNDING
        return _Comparison(is_same, is_same, is_same and is_near)
    if isinstance(expected, list) and isinstance(expected[0], dict):
        return _compare(answer[0], expected[0])  # The later labels can be in a near tie.
    if isinstance(expected, list):
        lengths = np.linalg.norm(answer), np.linalg.norm(expected)
        cosine = float(np.dot(answer, expected) / np.prod(lengths))
        return _Comparison(
            cosine,
            cosine >= _AGREEING_COSINE and bool(np.isclose(*lengths, rtol=0.1)),
            cosine >= _LEAST_COSINE and bool(np.isclose(*lengths, rtol=1e-3)),
        )
    difference = abs(answer - expected)
    error = difference / max(1, abs(expected))
    return _Comparison(1 - error, error <= _AGREEING_ERROR, difference <= _LOGIT_ROUNDING)
