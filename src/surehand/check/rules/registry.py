"""A rule is a generator of findings. Its decorator says what it is given, beside the subject."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.torchserve_files.archive import Archive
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
        RULES.append(lambda subject: (f for part in parts(subject) for f in rule(part, subject)))
        return rule

    return register


def _configs(subject: LintContext) -> list[Config]:
    return [subject.config] if subject.config.source.path else []


def _yamls(subject: LintContext) -> Iterator[ModelYaml]:
    return filter(None, [subject.loose_yaml, *(archive.yaml for archive in subject.archives)])


def _archives(subject: LintContext) -> list[Archive]:
    return subject.archives


def _models(subject: LintContext) -> list[RegisteredModel]:
    return [model for model in subject.models if model.load.url]


config_rule = _rules_for(_configs)
yaml_rule = _rules_for(_yamls)
archive_rule = _rules_for(_archives)
workflow_rule = _rules_for(lambda subject: subject.workflows)
model_rule = _rules_for(_models)
fleet_rule = _rules_for(lambda subject: [_models(subject)])
