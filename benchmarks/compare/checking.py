"""Compare every answer with the library's own float32 answer."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

_SCORE_ROUNDING = 1e-3
_LEAST_COSINE = 0.9999
_LOSSY_FLOOR = 0.9  # A lower agreement than this is a fault, not rounding.
_ENOUGH_TO_TELL = 100


class WrongAnswer(Exception):
    pass


class Checker:
    """Requires float32 answers to match within rounding, and scores those of a lower precision."""

    def __init__(self, who: str, reference: dict[str, Any], is_lossy: bool) -> None:
        self._who = who
        self._reference = reference
        self._is_lossy = is_lossy
        self._by_text: dict[str, list[float]] = defaultdict(list)

    @property
    def texts_checked(self) -> int:
        return len(self._by_text)

    @property
    def agreement(self) -> float:
        """The share of equal labels, or the mean cosine. Each text counts once."""
        return statistics.fmean(map(statistics.fmean, self._by_text.values()))

    def check(self, exchanges: Iterable[tuple[list[str], list[Any]]]) -> None:
        for texts, answers in exchanges:
            if len(answers) != len(texts):
                raise WrongAnswer(f"{self._who} gave {len(answers)} answers to {len(texts)} texts.")
            for text, answer in zip(texts, answers):
                expected = self._reference[text]
                agreement, matches = _compare(answer, expected)
                if not matches and not self._is_lossy:
                    raise WrongAnswer(
                        f"{self._who} answered {text!r} with {answer!s:.80}, not {expected!s:.80}."
                    )
                self._by_text[text].append(agreement)
        if self.texts_checked >= _ENOUGH_TO_TELL and not self.agreement >= _LOSSY_FLOOR:
            raise WrongAnswer(f"{self._who} agrees with float32 only {self.agreement:.1%}.")


def _compare(answer: Any, expected: Any) -> tuple[float, bool]:
    """How far the two agree, and whether they differ by no more than rounding."""
    if isinstance(expected, dict):
        is_same = answer["label"] == expected["label"]
        return is_same, is_same and abs(answer["score"] - expected["score"]) <= _SCORE_ROUNDING
    if isinstance(expected, list):
        lengths = np.linalg.norm(answer), np.linalg.norm(expected)
        cosine = float(np.dot(answer, expected) / np.prod(lengths))
        return cosine, cosine >= _LEAST_COSINE and np.isclose(*lengths, rtol=1e-3)
    return answer == expected, answer == expected
