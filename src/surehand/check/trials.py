"""Each fix is tried in memory first, and one that would cause an error is left to a person."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from surehand.check.context import Finder, LintContext
from surehand.check.findings import Finding
from surehand.check.fixing import Drafts
from surehand.check.guards import left_to_a_person
from surehand.check.rules import findings_for

_FEW = 8
"""More fixes of one kind than this are first tried together, since a trial is a whole check."""
_MOST_FOLLOW_UPS = 4


@dataclass(frozen=True)
class Trials:
    finder: Finder
    drafts: Drafts
    subject: LintContext
    findings: list[Finding]

    def without_harmful_fixes(self) -> list[Finding]:
        kinds: dict[object, list[Finding]] = {}
        for each in self.findings:
            # What gets the server to start can only uncover errors.
            if each.fix and each.is_fixable and not each.is_fatal:
                kinds.setdefault((each.code, each.fix.place.source), []).append(each)
        held = {old: new for kind in kinds.values() for old, new in self._held_back(kind).items()}
        return [held.get(each, each) for each in self.findings]

    def _held_back(self, kind: list[Finding]) -> dict[Finding, Finding]:
        held: dict[Finding, Finding] = {}
        if len(kind) > _FEW and not self._error_from(kind):
            return held
        harmless: list[Finding] = []
        for each in kind:
            if error := self._error_from([each]) or (
                self._error_from([*harmless, each]) if harmless else None
            ):
                held[each] = left_to_a_person(each, f"causes {error.code}: {error.message}")
            else:
                harmless.append(each)
        return held

    def _error_from(self, fixed: list[Finding]) -> Finding | None:
        drafts, new = self.drafts.fork(), fixed
        finder = replace(self.finder, read=drafts.read)
        # A renamed key's value may have a slip of its own, which `--fix` would go on to mend.
        for _ in range(_MOST_FOLLOW_UPS):
            if not drafts.apply(new):
                break
            after = finder.find()
            if _served(after) - _served(self.subject):
                return None  # The errors of a model that was not loaded were there all along.
            new = self._new_errors(findings_for(after))
        return next(iter(new), None)

    def _new_errors(self, after: list[Finding]) -> list[Finding]:
        """By kind and file, since a fix moves lines and changes the numbers in messages."""
        more = _errors_in(after) - _errors_in(self.findings)
        return [each for each in after if each.severity == "error" and _kind(each) in more]


def _errors_in(findings: list[Finding]) -> Counter[tuple[str, str]]:
    return Counter(_kind(each) for each in findings if each.severity == "error")


def _kind(finding: Finding) -> tuple[str, str]:
    return finding.code, finding.place.source.name


def _served(subject: LintContext) -> set[str]:
    return {model.load.url for model in subject.models if subject.config.loads_models}
