"""A comparison as text for a person, and as JSON for a program."""

from __future__ import annotations

import json

from surehand.compare.comparison import Comparison, Difference, Summary

_MAX_IN_TEXT = 10
_MAX_IN_JSON = 1000


def as_text(comparison: Comparison, wanted: float) -> str:
    agreement, lines = comparison.agreement, []
    for difference in comparison.differences[:_MAX_IN_TEXT]:
        lines += [describe(difference), ""]
    if agreement.misses > _MAX_IN_TEXT:
        lines += [f"And {agreement.misses - _MAX_IN_TEXT:,} more differ. --json lists them.", ""]
    lines.append(f"{'':3}  {'errors':>6}  {'median latency':>14}  {'95th percentile':>15}")
    lines += [_row("OLD", comparison.old), _row("NEW", comparison.new), ""]
    if comparison.both_failed:
        lines.append(f"Failed on both sides, and so not agreeing: {comparison.both_failed:,}.")
    if comparison.with_null:
        lines.append(f"Agreeing with a null, which may stand for NaN: {comparison.with_null:,}.")
    if comparison.is_constant:
        lines.append("OLD gave every sample the same answer, so check that it reads them.")
    lines.append(f"Identical byte for byte: {comparison.identical:,}.")
    if agreement.reaches(wanted) and agreement.least < wanted < 1:
        least = _percent(agreement.least)
        lines.append(f"With 95% confidence, these samples show only {least}. More would show more.")
    return "\n".join([*lines, verdict(comparison, wanted)])


def verdict(comparison: Comparison, wanted: float) -> str:
    agreement = comparison.agreement
    hits = agreement.count - agreement.misses
    return (
        f"Agreement: {_percent(hits / agreement.count)} ({hits:,} of {agreement.count:,}), which "
        f"{'reaches' if agreement.reaches(wanted) else 'is under'} the required {100 * wanted:g}%."
    )


def describe(difference: Difference) -> str:
    sample, given, at, old, new = difference
    where = f"\n  at   {at}" if at else ""
    return f"{sample}: {given}{where}\n  OLD  {old}\n  NEW  {new}"


def as_json(comparison: Comparison, wanted: float) -> str:
    agreement = comparison.agreement
    hits = agreement.count - agreement.misses
    document = {
        "passed": agreement.reaches(wanted),
        "agreement": 100 * hits / agreement.count,
        "samples": agreement.count,
        "agreeing": hits,
        "identical": comparison.identical,
        "both_failed": comparison.both_failed,
        "with_null": comparison.with_null,
        "constant": comparison.is_constant,
        "old": comparison.old._asdict(),
        "new": comparison.new._asdict(),
        "differences": [each._asdict() for each in comparison.differences[:_MAX_IN_JSON]],
    }
    return json.dumps(document, indent=2)


def _row(name: str, summary: Summary) -> str:
    times = summary.median_ms, summary.p95_ms
    median, p95 = ("-" if each is None else f"{each:,.1f} ms" for each in times)
    return f"{name}  {summary.errors:>6,}  {median:>14}  {p95:>15}  {summary.title}"


def _percent(share: float) -> str:
    """It rounds down, so that 100% means every sample."""
    return f"{int(share * 10_000 + 1e-6) / 100:g}%"
