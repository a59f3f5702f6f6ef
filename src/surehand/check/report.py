"""The result of a check, and its text and JSON forms. `redaction` keeps secrets out of both."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import typer

from surehand.check.autofix import AppliedFix
from surehand.check.findings import Finding
from surehand.check.redaction import as_typed, masked, printable
from surehand.core.errors import counted
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.startup import RegisteredModel

_BEFORE, _AFTER = 50, 40
"""How many characters of a long line to show before and after the location."""
_UNITS = {"maxBatchDelay": " ms", "responseTimeout": " s", "startupTimeout": " s"}
_COLOURS = {"error": "red", "warning": "yellow"}


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    """The findings that were not fixed, sorted by file and line."""
    fixed: list[AppliedFix]
    models: list[RegisteredModel]
    notes: list[str]

    @property
    def errors(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)

    @property
    def is_fatal(self) -> bool:
        return any(finding.is_fatal for finding in self.findings)


def as_json(report: Report) -> str:
    findings = [
        {
            "code": each.code,
            "severity": each.severity,
            "file": each.place.source.name,
            "line": each.place.line,
            "message": each.message,
            "effect": each.effect,
            "help": each.help,
            "fixable": each.is_fixable,
        }
        for each in report.findings
    ]
    models = [
        {
            "name": model.name,
            "version": model.version,
            "archive": masked(model.load.url),
            **{name: setting.value for name, setting in model.settings.items()},
            "origins": {name: setting.origin for name, setting in model.settings.items()},
        }
        for model in report.models
    ]
    fixed = [asdict(each) for each in report.fixed]
    whole = {"findings": findings, "fixed": fixed, "notes": report.notes, "models": models}
    return json.dumps(whole, indent=2)


def as_text(report: Report) -> str:
    """Render in colour. `typer.echo` strips the colour when the output is not a terminal."""
    blocks = [
        [
            f"{_bold('fixed', 'green')}[{each.code}]: "
            + printable(f"{_where(each.file, each.line)}: {each.summary}")
            for each in report.fixed
        ],
        *(list(_finding(finding)) for finding in report.findings),
        [_totals(report), *map(printable, report.notes)],
        *(list(_model(model)) for model in report.models if not report.is_fatal),
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _finding(finding: Finding) -> Iterator[str]:
    place, colour = finding.place, _COLOURS[finding.severity]
    margin = " " * len(str(place.line or 1))
    yield f"{_bold(f'{finding.severity}[{finding.code}]', colour)}: {printable(finding.message)}"
    yield f"{margin}--> {printable(_where(place.source.name, place.line))}"
    if place.line and place.end > place.start:
        before, marked, after = _excerpt(place)
        yield f"{margin} |"
        yield f"{place.line} | {before}{marked}{after}"
        yield f"{margin} | {' ' * len(before)}{_bold('^' * max(1, len(marked)), colour)}"
    yield f"{margin} = {_bold('effect')}: {printable(finding.effect)}"
    offer = " (--fix)" if finding.is_fixable else ""
    yield f"{margin} = {_bold('help')}{offer}: {printable(finding.help)}"


def _excerpt(place: Location) -> list[str]:
    line = Location(place.source, place.start, place.start).whole_lines
    text, start = masked(line.text), place.start - line.start
    end = min(place.end - line.start, start + _BEFORE + _AFTER)
    before, marked, after = text[:start], text[start:end], text[end:]
    before = before if len(before) <= _BEFORE else "..." + before[-_BEFORE:]
    after = after if len(after) <= _AFTER else after[:_AFTER] + "..."
    return [printable(as_typed(part).replace("\t", "    ")) for part in (before, marked, after)]


def _totals(report: Report) -> str:
    counts = {"error": report.errors, "warning": len(report.findings) - report.errors}
    found = " and ".join(counted(n, kind) for kind, n in counts.items() if n)
    fixable = sum(finding.is_fixable for finding in report.findings)
    offer = f" --fix mends {fixable}." if fixable else ""
    return _bold(f"Found {found or 'no faults'}.") + offer


def _model(model: RegisteredModel) -> Iterator[str]:
    archive = f" ({masked(model.load.url)})" if model.load.url else ""
    yield _bold(printable(f"{model.name} {model.version}".strip() + archive)) + " runs with:"
    for name, setting in model.settings.items():
        value = f"{setting.value}{_UNITS.get(name, '')}"
        yield printable(f"  {name:<16} {value:<8} {setting.origin}")


def _where(file: str, line: int | None) -> str:
    return f"{file}:{line}" if line else file


def _bold(text: str, colour: str | None = None) -> str:
    return typer.style(text, fg=colour, bold=True)
