"""The decorators that register a rule. A rule gets one thing to check, and the context."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.torchserve_files.model_yaml import ModelYaml
from surehand.torchserve_files.properties import Config
from surehand.torchserve_files.startup import RegisteredModel

Findings = Iterator[Finding]
Part = TypeVar("Part")
Rule = Callable[[Part, LintContext], Findings]

RULES: list[Callable[[LintContext], Findings]] = []


def _rules_for(
    parts: Callable[[LintContext], Iterable[Part]],
) -> Callable[[Rule[Part]], Rule[Part]]:
    def register(rule: Rule[Part]) -> Rule[Part]:
        RULES.append(lambda context: (f for part in parts(context) for f in rule(part, context)))
        return rule

    return register


def _configs(context: LintContext) -> list[Config]:
    return [context.config] if context.config.source.path else []


def _yamls(context: LintContext) -> Iterator[ModelYaml]:
    return filter(None, [context.loose_yaml, *(archive.yaml for archive in context.archives)])


def _models(context: LintContext) -> list[RegisteredModel]:
    return [model for model in context.models if model.load.url]


config_rule = _rules_for(_configs)
"""Called with the config.properties, if there is one."""
yaml_rule = _rules_for(_yamls)
"""Called with each model-config.yaml, inside an archive or not."""
archive_rule = _rules_for(lambda context: context.archives)
"""Called with each archive."""
workflow_rule = _rules_for(lambda context: context.workflows)
"""Called with the path of each .war file."""
model_rule = _rules_for(_models)
"""Called with each model that TorchServe would register, with its settings resolved."""
all_models_rule = _rules_for(lambda context: [_models(context)])
"""Called once, with the list of those models."""
