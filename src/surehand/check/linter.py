"""Running a check, with or without `--fix`."""

from __future__ import annotations

from pathlib import Path

from surehand.check.autofix import FixVerifier, PendingEdits, lint
from surehand.check.context import ContextLoader
from surehand.check.report import Report
from surehand.core.devices.resources import usable_cores, usable_memory
from surehand.core.devices.selection import count_gpus
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.startup import Machine

_MAX_ROUNDS = 1000  # Moving a setting to the models takes a round for each of them.


def check_path(
    path: Path, store: Path | None = None, fix: bool = False, machine: Machine | None = None
) -> Report:
    pending = PendingEdits()
    machine = machine or Machine(usable_cores(), count_gpus(), usable_memory())
    loader = ContextLoader(path, store, machine, pending.read)
    for rounds_left in reversed(range(_MAX_ROUNDS)):
        context = loader.load()
        findings = FixVerifier(loader, pending, context, lint(context)).without_harmful_fixes()
        if not (fix and rounds_left and pending.apply(findings)):
            break
    pending.save()
    findings.sort(key=lambda each: _reading_order(each.place))
    report = Report(findings, pending.applied, context.models, context.notes)
    if report.is_fatal:
        report.notes.insert(0, "TorchServe will not serve until the errors are mended.")
    return report


def _reading_order(place: Location) -> tuple[bool, str, int]:
    """The sort key for findings. Files that the user can edit come first."""
    return not place.source.path, place.source.name, place.start
