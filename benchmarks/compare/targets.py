"""The project's speed targets, beside what was measured."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.compare.results import Results, Section
from benchmarks.compare.rows import PEERS
from benchmarks.compare.workloads import SCALES

_DEFAULT = {"lone": 1, "crowd": 1.5, "bulk": 2.5}
_TUNED_AVX2 = {"lone": 2.5, "crowd": 3, "bulk": 5}
_TUNED_FAST = {"lone": 3, "crowd": 6, "bulk": 10}
_ON_TORCHSERVE = {"crowd": 1.3, "bulk": 2.5}
_AGREEMENT = 0.995


class Target(NamedTuple):
    what: str
    against: str
    measured: float | None
    goal: float
    form: str = "{:.2f}×"  # noqa: RUF001
    is_ceiling: bool = False
    counts: bool = True
    """False for a speed that was bought with too many changed answers."""

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not run"
        is_met = self.measured <= self.goal if self.is_ceiling else self.measured >= self.goal
        if not is_met:
            return "**missed**"
        return "met" if self.counts else "**missed** (agreement)"


def targets(results: Results) -> Iterator[Target]:
    section = results.on_cpu("classifier")

    def against_best(what: str, row: str, workload: str, goal: float) -> Target:
        peer = section.best(PEERS, workload)
        gain = section.gain(row, peer, workload)
        return Target(f"{what}: {workload}", PEERS.get(peer, "the best peer"), gain, goal)

    for workload, goal in _DEFAULT.items():
        yield against_best("Default", "surehand", workload, goal)
    agreement = section.rows["tuned"].agreement if "tuned" in section.rows else None
    yield Target("Tuned: equal labels, on unseen texts", "float32", agreement, _AGREEMENT, "{:.2%}")
    is_fast = results.has_fast_arithmetic
    what = f"Tuned, on a CPU with {'bf16 or VNNI' if is_fast else 'neither bf16 nor VNNI'}"
    for workload, goal in (_TUNED_FAST if is_fast else _TUNED_AVX2).items():
        target = against_best(what, "tuned", workload, goal)
        yield target._replace(counts=(agreement or 0) >= _AGREEMENT)
    yield against_best("Default, the small caller's p99", "surehand", "mixed", 50)
    share = section.gain("surehand", "bare", "bulk")
    yield Target("Default: bulk", "the bare loop", share, 0.9, "{:.1%}")
    if "bare-tuned" in section.rows:
        share = section.gain("tuned", "bare-tuned", "bulk")
        yield Target("Tuned: bulk", "the bare loop", share, 0.9, "{:.1%}")
    no_op = results.on_cpu("no-op").gain("surehand", "kserve", "crowd")
    yield Target("No-op", PEERS["kserve"], no_op, 1)
    for workload, goal in _ON_TORCHSERVE.items():
        gain = section.gain("surehand-torchserve", "torchserve", workload)
        yield Target(f"On TorchServe: {workload}", PEERS["torchserve"], gain, goal)
    yield Target("Memory", PEERS["kserve"], _extra_memory(section), 250, "{:+.0f} MB", True)
    yield from _scale(section)


def _extra_memory(section: Section) -> float | None:
    """The worse of the two moments at which memory is read."""
    extras = [
        ours - theirs
        for name in ("ready_mb", "after_mb")
        for ours, theirs in zip(section.values("surehand", name), section.values("kserve", name))
    ]
    return max(extras, default=None)


def _scale(section: Section) -> Iterator[Target]:
    row = "tuned" if "tuned" in section.rows else "surehand"
    small, large = SCALES
    for name, title, goal in (("ms_a_text", "time a text", 0.1), ("peak_mb", "peak memory", 0.2)):
        before, after = (section.median(row, f"{name}_{count}") for count in SCALES)
        what = f"{'Tuned' if row == 'tuned' else 'Default'}, {large:,} texts at once: {title}"
        yield Target(what, f"{small:,} texts", before and after / before - 1, goal, "{:+.1%}", True)
