"""Write the results as Markdown."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator

from benchmarks.compare.results import WORKLOADS, Results, Section
from benchmarks.compare.rows import FLOAT32_PEERS
from benchmarks.compare.targets import verdicts
from benchmarks.compare.workloads import SCALES

_SERVER_COLUMNS = {"start_s": "Start-up, s", "ready_mb": "MB when ready", "after_mb": "MB after"}
_OWN_SERVERS = ("surehand-torchserve", "surehand", "tuned")
_NO_OP_COLUMNS = {"crowd": "Requests/s", "client_us": "The client's CPU, µs a request"}


def to_markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in results.versions.items())
    parts = [
        f"Texts: {results.texts}. Versions: {versions}.",
        "A figure is the median of interleaved rounds, with their range. "
        "A figure without a range comes from a single round.",
    ]
    for section in results.sections.values():
        parts += _section(section)
    return "\n\n".join([*parts, *_targets(results)]) + "\n"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}"


def _table(head: list[str], lines: Iterable[list[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (head, *lines))
    return "\n".join([first, "|---" * len(head) + "|", *rest])


def _ratios(section: Section) -> Iterator[str]:
    """How many times as fast each of surehand's servers is as the fastest float32 peer."""
    peers = {name: peer for name in WORKLOADS if (peer := section.best(FLOAT32_PEERS, name))}
    rows = [row for row in _OWN_SERVERS if row in section.rows]
    if not (peers and rows):
        return
    lines = [["Fastest float32 peer", *(section.title(peer) for peer in peers.values())]]
    for row in rows:
        gains = (section.gain(row, peer, name) for name, peer in peers.items())
        lines.append([section.title(row), *(f"{gain:.2f}x" if gain else "" for gain in gains)])
    yield _table(["Times as fast", *(WORKLOADS[name].title(section.load) for name in peers)], lines)


def _spread(values: list[float]) -> str:
    if len(values) < 2:
        return number(values[0]) if values else ""
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def _targets(results: Results) -> Iterator[str]:
    by_cpu = defaultdict(list)
    for cpu, verdict in verdicts(results):
        by_cpu[cpu].append(list(verdict))
    for cpu, lines in by_cpu.items():
        yield f"## Targets on {cpu}"
        failed = [
            f"{section.title(name)} on {section.heading}"
            for section in results.sections.values()
            for name, row in section.rows.items()
            if row.failure and section.hardware == cpu
        ]
        if failed:
            yield f"These peers failed, and so set no target: {'; '.join(failed)}."
        yield _table(["", "Measure", "Against", "Result", "Target", "Met", "CPU's limit"], lines)


def _columns(section: Section) -> dict[str, str]:
    speeds = {name: f"{each.title(section.load)}, {each.unit}" for name, each in WORKLOADS.items()}
    titles = _NO_OP_COLUMNS if section.task == "no-op" else {**speeds, **_SERVER_COLUMNS}
    return {
        name: title
        for name, title in titles.items()
        if any(section.values(row, name) for row in section.rows)
    }


def _section(section: Section) -> Iterator[str]:
    yield f"## {section.heading}"
    yield f"On {section.hardware}."
    columns = _columns(section)
    has_vectors = section.task == "embedder"
    lines = [
        [
            section.title(name),
            *(_spread(section.values(name, column)) for column in columns),
            f"{row.agreement:.2%} of {row.items_checked}",
            *([f"{row.closeness:.5f}"] if has_vectors else []),
        ]
        for name, row in section.rows.items()
        if row.agreement is not None
    ]
    checks = ["Agreement", "Mean cosine"] if has_vectors else ["Agreement"]
    yield _table(["", *columns.values(), *checks], lines)
    for name, row in section.rows.items():
        if row.failure:
            yield f"{section.title(name)} could not run this model: {row.failure}"
    yield from _ratios(section)
    for arithmetic, search in section.searches.items():
        once, medians = (
            ", ".join(f"{size}: {number(speed)}" for size, speed in search[stage].items())
            for stage in ("once", "medians")
        )
        yield (
            f"The peers' batch size for {arithmetic} is {search['best']}. "
            f"Items/s by size: {once}. Medians of the fastest: {medians}."
        )
    if section.tuned_settings:
        settings = (f"`{name}: {value}`" for name, value in section.tuned_settings.items())
        yield f"Tuned settings: {', '.join(settings)}."
    if section.limits:
        limits = (f"{number(limit)} in {name}" for name, limit in section.limits.items())
        yield f"The CPU's limit, in items/s: {', '.join(limits)}."
    yield from _scale(section)


def _scale(section: Section) -> Iterator[str]:
    for row in section.rows:
        if section.values(row, f"peak_mb_{SCALES[0]}"):
            lines = [
                [
                    f"{count:,} texts in one request",
                    f"{section.median(row, f'ms_a_text_{count}'):.2f}",
                    _spread(section.values(row, f"peak_mb_{count}")),
                ]
                for count in SCALES
            ]
            yield _table([section.title(row), "ms a text", "Peak RSS, MB"], lines)
