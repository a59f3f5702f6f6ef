"""Judging two sides' replies to the same samples."""

from __future__ import annotations

import itertools
import json
import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from surehand.compare.answers import Answers, has_nan, leaves, read_answers
from surehand.compare.requests import Input
from surehand.compare.sides import Reply, Side, printable
from surehand.core.engine.agreement import agree, labels_vary_among
from surehand.core.errors import SetupError, quote
from surehand.core.protocol.bodies import media_type
from surehand.core.protocol.messages import Part
from surehand.evaluation.agreement import Agreement

_SHOWN = 200
"""The most characters that are kept of an input, an answer or an error."""


class Run(NamedTuple):
    """What one side was sent, and what it replied."""

    side: Side
    bodies: Sequence[Part]
    replies: Sequence[Reply]


class Difference(NamedTuple):
    """Each field is short, and safe to print."""

    sample: str
    input: str
    at: str
    """Where in two long answers they first differ, or nothing if they are shown whole."""
    old: str
    new: str


class Summary(NamedTuple):
    title: str
    errors: int
    median_ms: float | None
    """Of the samples that it answered, if any."""
    p95_ms: float | None


@dataclass(frozen=True)
class Comparison:
    agreement: Agreement
    identical: int
    """How many agreeing responses are the same byte for byte."""
    both_failed: int
    with_null: int
    """How many agreeing answers hold a null, which from a server may stand for NaN."""
    is_constant: bool
    """Whether OLD gave several samples one response, as an ignored input would."""
    old: Summary
    new: Summary
    differences: list[Difference]


class _Failure(NamedTuple):
    cause: str


def judge(samples: Sequence[Input], old: Run, new: Run) -> Comparison:
    """A sample that either side fails never agrees. Raise if there is nothing to compare with."""
    expected, got = ([_outcome(reply) for reply in run.replies] for run in (old, new))
    _check_comparable(old.side, expected, got)
    labels_vary = labels_vary_among(each.items for each in expected if isinstance(each, Answers))
    is_constant, is_new_constant = _is_constant(old), _is_constant(new)
    if is_constant and media_type(old.replies[0].body.content_type) == "text/html":
        raise SetupError(
            f"{old.side.name} gave one web page for every sample. Check its URL and key."
        )
    differences, identical, both_failed, with_null = [], 0, 0, 0
    for index, (sample, first, second) in enumerate(zip(samples, expected, got)):
        # One request that gets answers in two envelopes would break its callers.
        is_same_request = old.bodies[index] == new.bodies[index]
        found = _difference(first, second, labels_vary, is_same_request)
        if is_new_constant and not is_constant and first != second:
            # A model that always answers 0.0 would otherwise agree with any small numbers.
            found = found or ("", _show_outcome(first), _show_outcome(second))
        if found:
            differences.append(
                Difference(printable(sample.place, 100), _show(sample.value), *found)
            )
            both_failed += isinstance(first, _Failure) and isinstance(second, _Failure)
        else:
            identical += old.replies[index].body.content == new.replies[index].body.content
            with_null += any(leaf is None for leaf in leaves(first[0]))
    agreement = Agreement(len(differences), len(samples))
    summaries = _summary(old, expected), _summary(new, got)
    return Comparison(
        agreement, identical, both_failed, with_null, is_constant, *summaries, differences
    )


def _is_constant(run: Run) -> bool:
    return len(run.replies) > 1 and len({each.body.content for each in run.replies}) == 1


def _outcome(reply: Reply) -> Answers | _Failure:
    if not reply.is_ok:
        return _Failure(reply.describe())
    answers = read_answers(reply.body)
    if reply.has_nan or has_nan(answers.items):
        return _Failure(f"the answer holds NaN: {_show(_bare(answers))}")
    whole = _bare(answers)
    if isinstance(whole, dict) and "predictions" in whole and whole.get("errors"):
        return _Failure(_show(whole["errors"]))  # With "on_error": "item", these come in a 200.
    return answers


def _check_comparable(
    old: Side, expected: Sequence[Answers | _Failure], got: Sequence[Answers | _Failure]
) -> None:
    if all(isinstance(each, _Failure) for each in expected):
        raise SetupError(
            f"{old.name} ({old.title}) failed on every sample, so there is nothing to compare "
            f"with. The first error: {printable(str(expected[0][0]), 300)}"
        )
    answers = (each.items for each in (*expected, *got) if isinstance(each, Answers))
    if all(leaf in (None, "") for items in answers for leaf in leaves(items)):
        raise SetupError("Every answer is empty or null, so there is nothing to compare.")


def _difference(
    old: Answers | _Failure, new: Answers | _Failure, labels_vary: bool, is_same_request: bool
) -> tuple[str, str, str] | None:
    """Return where two outcomes differ and what each has there, or None if they agree."""
    if isinstance(old, _Failure) or isinstance(new, _Failure):
        return "", _show_outcome(old), _show_outcome(new)
    if is_same_request and old.envelope != new.envelope:
        return "", printable(old.envelope, _SHOWN), printable(new.envelope, _SHOWN)
    if len(old.items) != len(new.items):
        return "the number of answers", str(len(old.items)), str(len(new.items))
    for index, pair in enumerate(zip(old.items, new.items)):
        if not agree(*pair, labels_vary):
            return _narrow(*pair, f"[{index}]" if len(old.items) > 1 else "", labels_vary)
    return None


def _narrow(old: Any, new: Any, at: str, labels_vary: bool) -> tuple[str, str, str]:
    """Go down into two long answers, so that the part which is shown is one that differs."""
    shown = _show(old), _show(new)
    if max(map(len, shown)) <= _SHOWN or type(old) is not type(new):
        return printable(at, _SHOWN), *shown
    if isinstance(old, dict):
        if old.keys() != new.keys():
            only = sorted(old.keys() - new.keys()), sorted(new.keys() - old.keys())
            return _narrow_to(f"{at} keys that the other lacks", *only)
        # A score beside a label may differ, so it is the last to be blamed.
        for key in sorted(old, key=lambda key: key == "score"):
            if not agree(old[key], new[key], labels_vary):
                return _narrow(old[key], new[key], f"{at}[{quote(key)}]", labels_vary)
    elif isinstance(old, list):
        if len(old) != len(new):
            return _narrow_to(f"{at} length", len(old), len(new))
        for index, pair in enumerate(zip(old, new)):
            if not agree(*pair, labels_vary):
                return _narrow(*pair, f"{at}[{index}]", labels_vary)
    elif isinstance(old, str):
        same = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, old, new)))
        start = max(0, same - 20)
        return _narrow_to(f"{at}[{start}:]" if start else at, old[start:], new[start:])
    return printable(at, _SHOWN), *shown


def _narrow_to(at: str, old: Any, new: Any) -> tuple[str, str, str]:
    return printable(at.strip(), _SHOWN), _show(old), _show(new)


def _bare(answers: Answers) -> Any:
    return answers.items[0] if len(answers.items) == 1 else answers.items


def _show_outcome(outcome: Answers | _Failure) -> str:
    if isinstance(outcome, _Failure):
        return printable(f"error: {outcome.cause}", _SHOWN)
    return _show(_bare(outcome))


def _show(value: Any) -> str:
    if isinstance(value, Part):
        return f"{len(value.content):,} bytes of {value.content_type}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes with CRC-32 {zlib.crc32(value):08x}"
    return printable(json.dumps(value, ensure_ascii=False, default=repr), _SHOWN)


def _summary(run: Run, outcomes: Sequence[Answers | _Failure]) -> Summary:
    pairs = zip(run.replies, outcomes)
    times = sorted(1000 * reply.seconds for reply, each in pairs if isinstance(each, Answers))
    errors, title = len(outcomes) - len(times), printable(run.side.title, _SHOWN)
    if not times:
        return Summary(title, errors, None, None)
    p95 = times[math.ceil(0.95 * len(times)) - 1]
    return Summary(title, errors, round(statistics.median(times), 2), round(p95, 2))
