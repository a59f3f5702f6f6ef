"""The rows and columns of the comparison, and the measurements that fill them."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.compare.workloads import BULK, CALLERS
from benchmarks.measuring import MODEL

MODELS = {"classifier": MODEL, "embedder": "sentence-transformers/all-MiniLM-L6-v2"}
TASKS = (*MODELS, "no-op")
PEERS = {
    "kserve": "stock KServe",
    "torchserve": "stock TorchServe",
    "litserve": "LitServe",
    "mosec": "mosec",
}
MATCHED = {f"{name}-matched": title for name, title in PEERS.items()}
"""The peers again, with the runtime and precision of the tuned row."""
TITLES = {
    **PEERS,
    "surehand-torchserve": "surehand on TorchServe",
    "surehand": "surehand, built-in server",
    "bare": "bare loop",
    **MATCHED,
    "tuned": "surehand, built-in server, tuned",
    "bare-tuned": "bare loop, tuned",
}
NEED_TUNING = (*MATCHED, "tuned", "bare-tuned")
SERVERS = tuple(name for name in TITLES if not name.startswith("bare"))


class Measure(NamedTuple):
    title: str
    unit: str
    more_is_better: bool


WORKLOADS = {
    "lone": Measure("One caller", "ms", False),
    "crowd": Measure(f"{CALLERS} callers", "texts/s", True),
    "bulk": Measure(f"{BULK} texts at once", "texts/s", True),
    "mixed": Measure(f"One caller beside {BULK}", "ms at p99", False),
}


def rounds_for(task: str, row: str, workload: str, rounds: int, best_peer: str | None) -> int:
    """The classifier's main rows get every round. The others get one, to keep the run short."""
    if task == "no-op":
        return rounds if workload == "crowd" else 0
    if row not in SERVERS and workload != "bulk":
        return 0
    if workload == "mixed":
        if task != "classifier" or row in MATCHED:
            return 0
        return rounds if row in ("surehand", best_peer) else 1
    return rounds if task == "classifier" and row not in (*MATCHED, "bare-tuned") else 1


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
    versions: dict[str, str]
    sections: dict[str, Section] = field(default_factory=dict)

    def on_cpu(self, task: str) -> Section:
        """The model's section for the CPU, which is empty if that model was not run."""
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
