"""The raw numbers, which are all that the report needs."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.compare.rows import TITLES, WORKLOADS


@dataclass
class Row:
    arithmetic: str = ""
    """The runtime and precision, if they are not eager torch in float32."""
    figures: dict[str, list[float]] = field(default_factory=dict)
    """For each measure, its value in each round."""
    agreement: float | None = None
    texts_checked: int = 0


@dataclass
class Section:
    """One model on one device."""

    task: str
    model: str
    device: str
    hardware: str
    rows: dict[str, Row] = field(default_factory=dict)
    searches: dict[str, dict[str, Any]] = field(default_factory=dict)
    tuned_settings: dict[str, Any] = field(default_factory=dict)

    def add(self, row: str, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.rows[row].figures.setdefault(name, []).append(value)

    def values(self, row: str | None, name: str) -> list[float]:
        return self.rows[row].figures.get(name, []) if row in self.rows else []

    def median(self, row: str | None, name: str) -> float | None:
        values = self.values(row, name)
        return statistics.median(values) if values else None

    def best(self, rows: Iterable[str], workload: str) -> str | None:
        medians = {row: self.median(row, workload) for row in rows if self.values(row, workload)}
        pick = max if WORKLOADS[workload].more_is_better else min
        return pick(medians, key=medians.get, default=None)

    def gain(self, row: str, other: str | None, workload: str) -> float | None:
        """How many times better `row` is."""
        ours, theirs = self.median(row, workload), self.median(other, workload)
        if ours is None or theirs is None:
            return None
        return ours / theirs if WORKLOADS[workload].more_is_better else theirs / ours

    def title(self, row: str) -> str:
        arithmetic = self.rows[row].arithmetic
        return TITLES[row] + (f" ({arithmetic})" if arithmetic else "")


@dataclass
class Results:
    texts: str
    has_fast_arithmetic: bool
    versions: dict[str, str]
    sections: dict[str, Section] = field(default_factory=dict)

    def on_cpu(self, task: str) -> Section:
        """Empty if it was not run."""
        return self.sections.get(f"{task} on cpu") or Section(task, "", "cpu", "")

    def save(self, file: Path) -> None:
        partial = file.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(file)

    @classmethod
    def load(cls, file: Path) -> Results:
        results = cls(**json.loads(file.read_text()))
        for key, saved in results.sections.items():
            rows = {name: Row(**row) for name, row in saved["rows"].items()}
            results.sections[key] = Section(**{**saved, "rows": rows})
        return results
