"""Rules for what runs on TorchServe but not on the built-in server. These are only warnings."""

from __future__ import annotations

from pathlib import Path

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.check.rules.registry import Findings, archive_rule, workflow_rule
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.unsupported import Unsupported, unsupported_in, workflow


@archive_rule
def needs_torchserve(archive: Archive, _: LintContext) -> Findings:
    if not archive.is_surehand:
        yield from map(_finding, unsupported_in(archive))


@workflow_rule
def workflows(path: Path, _: LintContext) -> Findings:
    yield _finding(workflow(path))


def _finding(found: Unsupported) -> Finding:
    effect = "TorchServe runs it, and `surehand serve` refuses it"
    return Finding("needs-torchserve", found.place, f"it needs {found.what}", effect, found.remedy)
