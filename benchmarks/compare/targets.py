"""The project's targets for speed, start-up and memory, and whether a run met them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.compare.results import TUNED_AGREEMENT, WORKLOADS, Results, Section

_SPEEDS = ("lone", "crowd", "bulk")
_SPECIALISED = {"surehand": (1, 1.5, 1.3), "tuned": (1, 1.5, 1.3)}
_RATIOS = {
    "classifier": {"surehand": (1.2, 2.2, 2.5), "tuned": (3.3, 4.5, 5.5)},
    "embedder": _SPECIALISED,
    "reranker": _SPECIALISED,
    "image classifier": {"tuned": (1.5, 2, 2)},
}
"""By task and row: the least ratio to the best peer, for each of `_SPEEDS`."""
_WITH_BF16_OR_VNNI = {("classifier", "tuned"): (4, 8, 10)}
_NO_OP_RATIO = 0.9
_START_RATIO = 1.1
_EXTRA_MB = 100


class Verdict(NamedTuple):
    subject: str
    measure: str
    peer: str
    result: str
    target: str
    met: str
    limit: str = ""
    """The result if surehand did nothing but matrix products, at the CPU's best rate."""


def verdicts(results: Results) -> Iterator[tuple[str, Verdict]]:
    """Each target that the run measured, with the name of the CPU."""
    for section in results.sections.values():
        if section.device == "cpu":
            for verdict in (*_speeds(section), *_no_op(section), *_server_costs(section)):
                yield section.hardware, verdict


def _speeds(section: Section) -> Iterator[Verdict]:
    for row, ratios in _RATIOS.get(section.task, {}).items():
        if "vnni" in section.hardware or "bf16" in section.hardware:
            ratios = _WITH_BF16_OR_VNNI.get((section.task, row), ratios)
        for workload, least in zip(_SPEEDS, ratios):
            yield from _speed(section, row, section.rival(row, workload), workload, least)


def _no_op(section: Section) -> Iterator[Verdict]:
    if section.task == "no-op":
        yield from _speed(section, "surehand", "mosec", "crowd", _NO_OP_RATIO)


def _speed(
    section: Section, row: str, peer: str | None, workload: str, least: float
) -> Iterator[Verdict]:
    if (gain := section.gain(row, peer, workload)) is None:
        return
    met, agreement = _yes_or_no(gain >= least), section.rows[row].agreement
    if section.task == "classifier" and agreement < TUNED_AGREEMENT:
        met = f"No: {agreement:.1%} agreement"
    subject = f"{section.heading}, {'tuned' if row == 'tuned' else 'default'}"
    measure = WORKLOADS[workload].title(section.load)
    limit = workload != "lone" and section.limit(row)
    best = f"{limit / section.median(peer, workload):.2f}x" if limit else ""
    result, target = f"{gain:.2f}x", f"{least}x or more"
    yield Verdict(subject, measure, section.title(peer), result, target, met, best)


def _server_costs(section: Section) -> Iterator[Verdict]:
    both = ("surehand", "kserve")
    if not section.has_every_workload or not all(section.values(row, "after_mb") for row in both):
        return
    subject, peer = f"{section.heading}, default", section.title("kserve")
    ours, theirs = (section.median(row, "start_s") for row in both)
    ratio = ours / theirs
    met = _yes_or_no(ratio <= _START_RATIO)
    yield Verdict(subject, "Start-up", peer, f"{ratio:.2f}x", f"{_START_RATIO}x or less", met)
    ours, theirs = (section.median(row, "after_mb") for row in both)
    extra = ours - theirs
    met = _yes_or_no(extra <= _EXTRA_MB)
    target = f"+{_EXTRA_MB} MB or less"
    yield Verdict(subject, "Memory after load", peer, f"{extra:+.0f} MB", target, met)


def _yes_or_no(is_met: bool) -> str:
    return "Yes" if is_met else "No"
