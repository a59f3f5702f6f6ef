"""Private. The lint rules.

To add a rule:

1. Write a generator of findings in the module for its topic. Its decorator, from `registry`,
   registers it and says what it is called with:

       @config_rule
       def debug_mode(config: Config, context: LintContext) -> Findings:
           if config.is_on("debug"):
               place = config.in_effect["debug"].key
               effect = "TorchServe gives each model one worker"
               yield Finding("worker-count", place, "debug is on", effect, "remove it")

2. If that is a new module, import it below.
3. If the finding has a new code, add it to `findings.CODES` and to docs/reference/check.md.
4. To let `--fix` repair it, give the finding a `Fix`. `edits` has the common ones.
5. Add a case to the tests in tests/check/.
"""

from __future__ import annotations

from itertools import islice

from surehand.check.context import LintContext
from surehand.check.findings import Finding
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

_MAX_FINDINGS_PER_RULE = 100


def findings_for(context: LintContext) -> list[Finding]:
    found = [list(islice(rule(context), _MAX_FINDINGS_PER_RULE + 1)) for rule in RULES]
    if context.config.is_for_mms:
        found = [for_mms([finding for each in found for finding in each], context)]
    if any(len(each) > _MAX_FINDINGS_PER_RULE for each in found):
        context.notes += [f"Only the first {_MAX_FINDINGS_PER_RULE} findings of a kind are shown."]
    return list(
        dict.fromkeys(finding for each in found for finding in each[:_MAX_FINDINGS_PER_RULE])
    )
