"""Who is compared, on what, and how often."""

from __future__ import annotations

from typing import NamedTuple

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
    "surehand": "surehand on KServe",
    "bare": "bare loop",
    **MATCHED,
    "tuned": "surehand on KServe, tuned",
    "bare-tuned": "bare loop, tuned",
}
NEED_TUNING = (*MATCHED, "tuned", "bare-tuned")
SERVERS = tuple(name for name in TITLES if not name.startswith("bare"))


class Measure(NamedTuple):
    title: str
    unit: str
    more_is_better: bool


WORKLOADS = {
    "lone": Measure("Lone", "ms", False),
    "crowd": Measure("Crowd", "texts/s", True),
    "bulk": Measure("Bulk", "texts/s", True),
    "mixed": Measure("Mixed, p99", "ms", False),
}


def rounds_for(task: str, row: str, workload: str, rounds: int, best_peer: str | None) -> int:
    """Rows that a target rests on get every round, and the others one, to keep the run short."""
    if task == "no-op":
        return rounds if workload == "crowd" else 0
    if row not in SERVERS and workload != "bulk":
        return 0
    if workload == "mixed":
        if task != "classifier" or row in MATCHED:
            return 0
        return rounds if row in ("surehand", best_peer) else 1
    return rounds if task == "classifier" and row not in (*MATCHED, "bare-tuned") else 1
