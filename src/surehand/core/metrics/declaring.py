"""Checks a new metric, and keeps all that this process has declared."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable

from surehand.core.errors import quote
from surehand.core.metrics import recording
from surehand.core.metrics.recording import UNSAFE, Family
from surehand.core.metrics.samples import SUFFIXES, Definition, Labels

_MAX_METRICS = 200
_MAX_BUCKETS = 100
_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]{0,199}")

_families: dict[str, Family] = {}


def declare(
    kind: str, name: str, description: str, label_names: Iterable[str], buckets: Iterable[float]
) -> Family:
    """Declaring the same metric again returns the first, as a file may be imported twice."""
    _check_name("a metric", name)
    name = name.removesuffix("_total") if kind == "counter" else name
    _check_name("a metric", name)
    if f"{name}_".startswith("surehand_"):
        raise ValueError(f'Rename the metric {quote(name)}: "surehand_" is for surehand\'s own.')
    if not isinstance(description, str) or isinstance(label_names, str):
        raise TypeError(
            "A metric takes a name, a description and a list of label names, such as "
            f'{kind.title()}({quote(name)}, "What it measures.", ["plan"]).'
        )
    bounds = _check_buckets(name, buckets) if kind == "histogram" else ()
    labels = _check_label_names(name, tuple(label_names))
    definition = Definition(kind, name, labels, bounds, UNSAFE.sub(" ", description))
    with recording.lock:
        family = _families.get(name)
        if family and family.definition[:-1] == definition[:-1]:
            return family
        _check_room(definition)
        family = _families[name] = Family(definition)
        if not labels:
            family.select((), {})
        return family


def _check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{quote(name)} cannot name {what}. "
            "Use up to 200 ASCII letters, digits and underscores, and start with a letter."
        )


def _check_label_names(name: str, labels: Labels) -> Labels:
    for label in labels:
        _check_name(f"a label of {quote(name)}", label)
        if label in ("model", "le"):
            raise ValueError(f'Rename the label "{label}" of {quote(name)}: surehand sets it.')
        if labels.count(label) > 1:
            raise ValueError(f'The metric {quote(name)} has the label "{label}" twice. Remove one.')
    return labels


def _check_buckets(name: str, buckets: Iterable[float]) -> tuple[float, ...]:
    bounds = [bound for bound in map(float, buckets) if bound != math.inf]
    is_rising = bounds == sorted(set(bounds)) and all(map(math.isfinite, bounds))
    if not is_rising or not 0 < len(bounds) <= _MAX_BUCKETS:
        raise ValueError(
            f"The buckets of {quote(name)} must be 1 to {_MAX_BUCKETS} rising numbers, "
            "such as [0.1, 1, 10]."
        )
    return (*bounds, math.inf)


def _check_room(new: Definition) -> None:
    for old in (family.definition for family in _families.values()):
        if _published_names(old) & _published_names(new):
            buckets = f" and the buckets {list(old.buckets[:-1])}" if old.buckets else ""
            raise ValueError(
                f"The {new.kind} {quote(new.name)} clashes with the {old.kind} {quote(old.name)}, "
                f"which has the labels {list(old.label_names)}{buckets}. Rename one of them."
            )
    if len(_families) >= _MAX_METRICS:
        raise ValueError(
            f"There are {_MAX_METRICS} metrics already, so there is no room for {quote(new.name)}. "
            "Put what varies in a label, and not in the name."
        )


def _published_names(definition: Definition) -> set[str]:
    return {definition.name + suffix for suffix in ("", *SUFFIXES[definition.kind])}
