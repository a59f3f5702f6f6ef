"""A whole check, with or without `--fix`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from surehand.check.context import Finder
from surehand.check.findings import Finding
from surehand.check.fixing import Drafts, Mended
from surehand.check.rules import findings_for
from surehand.check.trials import Trials
from surehand.core.devices.capacity import usable_cores, usable_memory
from surehand.core.devices.selection import count_gpus
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.startup import Machine, RegisteredModel

_MOST_ROUNDS = 40


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    """What is left, by file and line."""
    fixed: list[Mended]
    models: list[RegisteredModel]
    notes: list[str]

    @property
    def errors(self) -> int:
        return sum(finding.severity == "error" for finding in self.findings)

    @property
    def is_fatal(self) -> bool:
        return any(finding.is_fatal for finding in self.findings)


def check_path(
    path: Path, store: Path | None = None, fix: bool = False, machine: Machine | None = None
) -> Report:
    drafts = Drafts()
    machine = machine or Machine(usable_cores(), count_gpus(), usable_memory())
    finder = Finder(path, store, machine, drafts.read)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        subject = finder.find()
        findings = Trials(finder, drafts, subject, findings_for(subject)).without_harmful_fixes()
        if not (fix and rounds_left and drafts.apply(findings)):
            break
    drafts.save()
    findings.sort(key=lambda each: _reading_order(each.place))
    report = Report(findings, drafts.mended, subject.models, subject.notes)
    if report.is_fatal:
        report.notes.insert(0, "TorchServe will not serve until the errors are mended.")
    return report


def _reading_order(place: Location) -> tuple[bool, str, int]:
    """The files that a person can edit come first."""
    return not place.source.path, place.source.name, place.start
