"""Rules for a config of Multi Model Server, to which most of TorchServe's rules do not apply."""

from __future__ import annotations

import ast

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.check.listeners import listeners_of
from surehand.check.redaction import shown
from surehand.check.rules.registry import Findings
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.keys import MMS_PROPERTIES, same_name
from surehand.torchserve_files.properties import Config

_FOR_ANY_SERVER = ("missing-module", "flattened-file", "clashing-file", "secret")


def for_mms(findings: list[Finding], context: LintContext) -> list[Finding]:
    """Keep the findings that hold on any server, and add those for Multi Model Server."""
    kept = [each for each in findings if each.code in _FOR_ANY_SERVER]
    config = context.config
    return [*kept, *_ignored_keys(config), *_open_management(config), *_preload(config, context)]


def _ignored_keys(config: Config) -> Findings:
    for entry in config.entries:
        if entry.name not in MMS_PROPERTIES:
            help = "remove it, unless a plugin reads it"
            meant = same_name(entry.name, [*MMS_PROPERTIES, "batchSize", "maxBatchDelay"])
            if meant:
                is_key = meant in MMS_PROPERTIES
                help = f"write {meant}" if is_key else "give it in the call that registers a model"
            message = f"Multi Model Server has no key {shown(entry.name)}"
            place = entry.key if entry.name else entry.whole
            yield Finding("ignored-key", place, message, "it is ignored without a word", help)


def _open_management(config: Config) -> Findings:
    listener = listeners_of(config).get("management")
    if listener and listener.place and listener.is_public:
        yield Finding(
            "open-management",
            listener.place,
            "management is open to the network",
            "Multi Model Server has no tokens, so whoever reaches it can run their own code here",
            "move it to http://127.0.0.1:8081",
            is_error=True,
        )


def _preload(config: Config, context: LintContext) -> Findings:
    if not config.is_on("preload_model"):
        return
    loaded = dict.fromkeys(load.archive for load in context.loads if load.archive)
    names = [shown(each.path.name) for each in loaded if not _loads_after_the_fork(each)]
    if names or not loaded:
        whose = ", ".join(names[:3]) if names else "a model whose handler is not surehand's"
        yield Finding(
            "preload",
            config.in_effect["preload_model"].key,
            f"the workers are forked after {whose} has loaded",
            'on a GPU they fail with "Cannot re-initialize CUDA in forked subprocess", '
            "and a library that has started threads may hang",
            "set preload_model=false, or put @surehand.guarded on the handler's class",
        )


def _loads_after_the_fork(archive: Archive) -> bool:
    decorators = (
        getattr(decorator, "id", "") or getattr(decorator, "attr", "")
        for module in archive.code.modules
        for node in module.statements()
        if isinstance(node, ast.ClassDef)
        for decorator in node.decorator_list
    )
    return archive.is_surehand or "guarded" in decorators
