"""Private. The rules. Importing a module registers those that it holds."""

from __future__ import annotations

from itertools import islice

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.check.guards import without_risky_fix
from surehand.check.rules import (  # noqa: F401
    archives,
    batching,
    handlers,
    ignored_keys,
    json_shape,
    model_yaml,
    names,
    network,
    portability,
    settings,
    text,
    values,
)
from surehand.check.rules.mms import for_mms
from surehand.check.rules.registry import RULES

_MOST_OF_A_RULE = 100


def findings_for(subject: LintContext) -> list[Finding]:
    found = [list(islice(rule(subject), _MOST_OF_A_RULE + 1)) for rule in RULES]
    if subject.config.is_for_mms:
        found = [for_mms([finding for each in found for finding in each], subject)]
    if any(len(each) > _MOST_OF_A_RULE for each in found):
        subject.notes += [f"Only the first {_MOST_OF_A_RULE} findings of a kind are shown."]
    shown = dict.fromkeys(finding for each in found for finding in each[:_MOST_OF_A_RULE])
    return [without_risky_fix(finding, subject.config) for finding in shown]
