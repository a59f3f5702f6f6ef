"""The measurements of one model, and their tables in Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from benchmarks.generation.callers import CALLERS, RUNNING_STREAMS
from benchmarks.measuring import cell

COLUMNS = {
    "crowd": (f"{CALLERS} callers, tokens/s", 1),
    "crowd_cpu": ("The same, for each CPU second", 1),
    "lone": ("One caller, tokens/s", 1),
    "first_alone": ("First token alone, ms", 0),
    "first_beside": (f"Beside {RUNNING_STREAMS} streams, ms", 0),
}
# The least share of tokens before a first difference: for surehand's default, and for any row.
MIN_DEFAULT_AGREEMENT = 0.95
MIN_AGREEMENT = 0.2


@dataclass
class Row:
    title: str
    flags: str = ""
    peer_precision: str | None = None
    figures: dict[str, list[float]] = field(default_factory=dict)
    """A figure of each round, by column."""
    counts: dict[str, int] = field(default_factory=dict)
    failure: str | None = None

    def add(self, column: str, figure: float) -> None:
        self.figures.setdefault(column, []).append(figure)

    def count(self, counts: dict[str, int]) -> None:
        self.counts = {name: self.counts.get(name, 0) + each for name, each in counts.items()}

    def median(self, column: str) -> float | None:
        values = self.figures.get(column)
        return statistics.median(values) if values and not self.failure else None

    @property
    def agreement(self) -> float:
        return self.counts["agreeing_tokens"] / max(
            self.counts["expected_tokens"], self.counts["tokens"]
        )


def to_markdown(title: str, rows: dict[str, Row]) -> str:
    titles = [each for each, _ in COLUMNS.values()]
    measured = [_cells(row) for row in rows.values() if row.figures and not row.failure]
    parts = [
        f"### {title}",
        _table(["", *titles, "Equal answers", "Tokens before a difference"], measured),
        _table(["", "Compared with", "Ratio", "Target", "Met"], _targets(rows)),
        *(f"{row.title} failed. {row.failure}" for row in rows.values() if row.failure),
    ]
    return "\n\n".join(parts) + "\n"


def _cells(row: Row) -> list[str]:
    figures = [
        cell(row.figures[column], digits) if column in row.figures else ""
        for column, (_, digits) in COLUMNS.items()
    ]
    if not row.counts:
        return [row.title, *figures, "", ""]
    equal = f"{row.counts['equal']} of {row.counts['answers']}"
    return [row.title, *figures, equal, f"{row.agreement:.0%}"]


def _targets(rows: dict[str, Row]) -> Iterable[list[str]]:
    default, tuned = rows.get("surehand"), rows.get("tuned")
    peers = [row for row in rows.values() if row.peer_precision]
    exact = [row for row in peers if row.peer_precision == "float32"]
    release = [rows["release"]] if "release" in rows else []
    for title, ours, column, others, least in (
        (f"{CALLERS} callers, default settings", default, "crowd", release, 3),
        (f"{CALLERS} callers, default settings", default, "crowd", exact, 1),
        (f"{CALLERS} callers, tuned", tuned, "crowd", peers, 2),
        ("One caller, tuned", tuned, "lone", peers, 1),
    ):
        others = [row for row in others if row.median(column) and row.agreement >= MIN_AGREEMENT]
        if ours and ours.median(column) and others:
            best = max(others, key=lambda row: row.median(column))
            ratio = ours.median(column) / best.median(column)
            is_wrong = ours.agreement < (
                MIN_DEFAULT_AGREEMENT if ours is default else MIN_AGREEMENT
            )
            met = "No: its answers differ" if is_wrong else _yes(ratio >= least)
            yield [title, best.title, f"{ratio:.2f}×", f"at least {least}×", met]  # noqa: RUF001
    for name, ours in (("default settings", default), ("tuned", tuned)):
        if ours and ours.median("first_beside"):
            ratio = ours.median("first_beside") / ours.median("first_alone")
            title = f"First token beside {RUNNING_STREAMS} streams, {name}"
            yield [title, "Its wait alone", f"{ratio:.2f}×", "at most 3×", _yes(ratio <= 3)]  # noqa: RUF001


def _yes(is_met: bool) -> str:
    return "Yes" if is_met else "No"


def _table(titles: list[str], rows: Iterable[list[Any]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])
