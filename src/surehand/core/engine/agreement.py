"""Whether two answers count as the same, for `tune`, `compare` and the audit alike."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

_MIN_COSINE = 0.99
_TOLERANCE = 0.02
_SIZE_TOLERANCE = 0.1
_RANK_TOLERANCE = 0.1
_MIN_EMBEDDING_SIZE = 32  # A shorter vector is more likely a score for each class.


def agree(expected: Any, got: Any, labels_vary: bool = True) -> bool:
    """Labels must be equal, but their scores may differ. Embeddings are compared by cosine."""
    expected, got = (x.tolist() if hasattr(x, "tolist") else x for x in (expected, got))
    if isinstance(expected, dict) and isinstance(got, dict):
        if _best_key(expected) != _best_key(got):
            return False
        is_labelled = labels_vary and any(isinstance(value, str) for value in expected.values())
        return expected.keys() == got.keys() and all(
            agree(value, got[key], labels_vary)
            for key, value in expected.items()
            if not (is_labelled and key == "score" and _are_probabilities(value, got[key]))
        )
    if isinstance(expected, list) and isinstance(got, list):
        if len(expected) != len(got) or _best_label(expected) != _best_label(got):
            return False
        if len(got) > 1 and all(isinstance(each, float) for each in (*expected, *got)):
            return _vectors_agree(expected, got)
        if labels_vary and _is_ranking(expected) and _is_ranking(got):
            return _rankings_agree(expected, got)
        return all(agree(*pair, labels_vary) for pair in zip(expected, got))
    if isinstance(expected, float) and isinstance(got, float):
        are_nan = math.isnan(expected) and math.isnan(got)
        return are_nan or math.isclose(expected, got, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return isinstance(expected, bool) == isinstance(got, bool) and bool(expected == got)


def _best_key(answer: dict[Any, Any]) -> Any:
    """The best class of an answer such as {"cat": 0.9, "dog": 0.1}, or else None."""
    return (
        max(answer, key=answer.__getitem__, default=None)
        if _are_probabilities(*answer.values())
        else None
    )


def _best_label(answer: list[Any]) -> Any:
    """The best label of an answer that has a score for each, or else None."""
    is_scored = all(
        isinstance(each, dict)
        and each.keys() == {"label", "score"}
        and _are_probabilities(each["score"])
        for each in answer
    )
    return max(answer, key=lambda each: each["score"])["label"] if answer and is_scored else None


def labels_vary_among(answers: Iterable[Any]) -> bool:
    """A model with one logit gives every item the same label, and its score is the answer."""
    labels = {label for answer in answers for label in _scored_labels(answer)}
    return len(labels) != 1 or labels == {"None"}


def _scored_labels(answer: Any) -> Iterator[str]:
    if isinstance(answer, dict):
        if "score" in answer:
            yield str(answer.get("label"))
        answer = list(answer.values())
    for part in answer if isinstance(answer, list) else ():
        if isinstance(part, (dict, list)):
            yield from _scored_labels(part)


def _is_ranking(answer: list[Any]) -> bool:
    """A label for each token or sentence looks the same, but has repeats or is out of order."""
    if _best_label(answer) is None:
        return False
    scores = [each["score"] for each in answer]
    are_distinct = len({str(each["label"]) for each in answer}) == len(answer)
    return are_distinct and scores == sorted(scores, reverse=True)


def _rankings_agree(expected: list[Any], got: list[Any]) -> bool:
    """Rounding reorders the unlikely labels, so one may move if its score stays about the same."""
    before, after = (
        {str(each["label"]): each["score"] for each in side} for side in (expected, got)
    )
    return all(
        abs(before.get(label, 0) - after.get(label, 0)) <= _RANK_TOLERANCE
        for old, new in zip(expected, got)
        if old["label"] != new["label"]
        for label in (str(old["label"]), str(new["label"]))
    )


def _are_probabilities(*scores: Any) -> bool:
    return all(isinstance(score, float) and 0 <= score <= 1 for score in scores)


def _vectors_agree(expected: list[float], got: list[float]) -> bool:
    sizes = math.hypot(*expected) * math.hypot(*got)
    if not 0 < sizes < math.inf:
        return all(map(agree, expected, got))
    is_same_best = expected.index(max(expected)) == got.index(max(got))
    cosine = sum(a * b for a, b in zip(expected, got)) / sizes
    is_same_size = math.isclose(math.hypot(*expected), math.hypot(*got), rel_tol=_SIZE_TOLERANCE)
    return (
        cosine >= _MIN_COSINE and is_same_size and (len(got) >= _MIN_EMBEDDING_SIZE or is_same_best)
    )
