"""The measurements of a run, and the file that keeps them."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.compare.cases import IMAGES, SHORT
from benchmarks.compare.rows import FLOAT32_PEERS, SPECIALISTS, TITLES
from benchmarks.compare.workloads import Load

TUNED_AGREEMENT = 0.995


class Measure(NamedTuple):
    pattern: str
    unit: str
    more_is_better: bool

    def title(self, load: Load) -> str:
        return self.pattern.format(**load._asdict())


WORKLOADS = {
    "lone": Measure("One caller", "ms", False),
    "crowd": Measure("{callers} callers", "items/s", True),
    "bulk": Measure("{bulk} at once", "items/s", True),
    "mixed": Measure("One caller beside {bulk}", "ms at p99", False),
}


@dataclass
class Row:
    arithmetic: str = ""
    """The runtime and precision, if they are not eager torch in float32."""
    figures: dict[str, list[float]] = field(default_factory=dict)
    """For each measure, its value in each round."""
    agreement: float | None = None
    closeness: float | None = None
    items_checked: int = 0
    failure: str = ""
    """Why this peer could not run the model."""


@dataclass
class Section:
    """One model on one device, with one kind of input."""

    task: str
    model: str
    device: str
    hardware: str
    inputs: str = SHORT
    load: Load = Load()  # noqa: RUF009  It is immutable.
    rows: dict[str, Row] = field(default_factory=dict)
    searches: dict[str, dict[str, Any]] = field(default_factory=dict)
    tuned_settings: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    """For each precision, the items a second that the CPU's matrix products allow."""

    @property
    def heading(self) -> str:
        if self.task == "no-op":
            return "No-op"
        name = f"{self.model} in SimpleTransformers" if "simple" in self.task else self.model
        return name if self.inputs == IMAGES else f"{name}, {self.inputs}"

    @property
    def has_every_workload(self) -> bool:
        """Only the classifier's short texts get `mixed`, `scale` and several starts."""
        return (self.task, self.inputs) == ("classifier", SHORT)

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

    def rival(self, row: str, workload: str) -> str | None:
        """The peer that `row` is judged against: the best in float32, or of equal agreement."""
        peers = list(FLOAT32_PEERS)
        if row == "tuned" and self.values(row, workload):
            least = min(self.rows[row].agreement, TUNED_AGREEMENT)
            measured = (name for name in SPECIALISTS if self.values(name, workload))
            peers += [name for name in measured if self.rows[name].agreement >= least]
        return self.best(peers, workload)

    def gain(self, row: str, other: str | None, workload: str) -> float | None:
        """How many times better `row` is."""
        ours, theirs = self.median(row, workload), self.median(other, workload)
        if ours is None or theirs is None:
            return None
        return ours / theirs if WORKLOADS[workload].more_is_better else theirs / ours

    def limit(self, row: str) -> float | None:
        precision = self.tuned_settings.get("precision", "") if row == "tuned" else ""
        return self.limits.get(precision.replace("native", "") or "float32")

    def title(self, row: str) -> str:
        arithmetic = self.rows[row].arithmetic
        return TITLES[row] + (f" ({arithmetic})" if arithmetic else "")


def key_of(case: str, inputs: str, device: str) -> str:
    return f"{case}, {inputs}, on {device}"


@dataclass
class Results:
    texts: str
    versions: dict[str, str]
    sections: dict[str, Section] = field(default_factory=dict)

    def on_cpu(self, case: str, inputs: str = SHORT) -> Section:
        """The model's section for the CPU, which is empty if that model was not run."""
        return self.sections.get(key_of(case, inputs, "cpu")) or Section("", "", "cpu", "")

    def save(self, file: Path) -> None:
        partial = file.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(file)

    @classmethod
    def load(cls, file: Path) -> Results:
        results = cls(**json.loads(file.read_text()))
        for key, saved in results.sections.items():
            rows = {name: Row(**row) for name, row in saved["rows"].items()}
            results.sections[key] = Section(**{**saved, "rows": rows, "load": Load(*saved["load"])})
        return results
