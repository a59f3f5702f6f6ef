"""Rules for keys that TorchServe silently ignores, with advice on where each setting belongs."""

from __future__ import annotations

import re

from surehand.check import edits
from surehand.check.context import LintContext
from surehand.check.findings import Finding, Fix
from surehand.check.redaction import shown
from surehand.check.rules.registry import Findings, config_rule
from surehand.core.errors import nearest
from surehand.core.settings import SETTING_NAMES
from surehand.torchserve_files import startup
from surehand.torchserve_files.keys import (
    INT,
    MMS_ONLY,
    MODEL_NUMBERS,
    PROPERTIES,
    YAML_KEYS,
    same_name,
)
from surehand.torchserve_files.properties import Config, Property

_VARIABLE_NAME = re.compile(
    r"(OMP|MKL|KMP|CUDA|NCCL|PYTHON|HF_|LD_)\w{0,30}|\w{1,30}_(THREADS|LOCATION)"
)
_RETIRED = ("snapshot_store", "metrics_format")
_IGNORED = "TorchServe ignores it without a word"


@config_rule
def ignored_keys(config: Config, context: LintContext) -> Findings:
    continuation = {entry for entries in config.continuation_lines.values() for entry in entries}
    for entry in config.entries:
        is_marked = entry.key.start == 0 and entry.name.startswith("\xef\xbb\xbf")
        if entry.name not in PROPERTIES and entry not in continuation and not is_marked:
            help, fix = _advice_for_key(entry, context)
            message = f"TorchServe has no key {shown(entry.name)}"
            place = entry.key if entry.name else entry.whole
            yield Finding("ignored-key", place, message, _IGNORED, help, fix)


def _advice_for_key(entry: Property, context: LintContext) -> tuple[str, Fix | None]:
    name, config = entry.name, context.config
    is_prometheus = name == "metrics_format" and entry.value.strip() == "prometheus"
    if meant := same_name(name, PROPERTIES) or ("metrics_mode" if is_prometheus else None):
        if meant in config.in_effect:
            return f"remove it, since {meant} is set too", _comment_out(entry, f"{meant} is set")
        fix = Fix(f"renamed {shown(name)} to {meant}", entry.key, meant)
        return f"write {meant}", None if meant == "debug" else fix  # DEBUG may be for another tool.
    if field := same_name(name, MODEL_NUMBERS):
        home = "model_snapshot" if "model_snapshot" in config.in_effect else "models"
        others = " or the archive's model-config.yaml" if home == "models" else ""
        fields = "minWorkers and maxWorkers" if field == "minWorkers" else field
        help = f"each model has its own: set {fields} in {home}{others}"
        if context.models and all(model.settings[field].place for model in context.models):
            help = f"remove it: {_stated(field, context)}, which is where to change it"
        return help, _move(entry, field, context)
    if field := same_name(name, YAML_KEYS):
        return f"set {field} in the archive's model-config.yaml", None
    if name in SETTING_NAMES:
        return f'set {name} under "surehand:" in model-config.yaml', None
    if _VARIABLE_NAME.fullmatch(name):
        help = (
            f"a key never becomes an environment variable: export {name} before TorchServe starts"
        )
        return help, _comment_out(entry, "export it instead")
    if name in MMS_ONLY:
        return "remove it: only Multi Model Server has it", _comment_out(entry, "it has no effect")
    if name in _RETIRED:
        return "remove it: TorchServe 0.12 does not have it", _comment_out(
            entry, "it has no effect"
        )
    if name.startswith((";", "//")):
        return "a comment starts with #", _comment_out(entry, "it was meant as a comment")
    if near := nearest(name, PROPERTIES, cutoff=0.75):
        return f"did you mean {near}?", None
    return "remove it, unless a plugin reads it", None


def _comment_out(entry: Property, reason: str) -> Fix:
    return edits.comment_out(entry.whole, f"commented out {shown(entry.name)}: {reason}")


def _move(entry: Property, field: str, context: LintContext) -> Fix | None:
    """Copy the value to a model that lacks one. Once all have one, comment the key out."""
    config, models, text = context.config, context.models, entry.value.strip()
    if not (INT.accepts(text) and int(text) > 0 and models and len(models) == len(context.loads)):
        return None
    for model in models:
        if not model.settings[field].place:
            fields = {field: int(text)}
            if field == "minWorkers" and not model.settings["maxWorkers"].place:
                fields["maxWorkers"] = int(text)
            return _add_to_model(model, fields, entry, config)
    return _comment_out(entry, _stated(field, context))


def _stated(field: str, context: LintContext) -> str:
    settings = (model.settings[field] for model in context.models)
    return f"{field} is " + " and ".join(sorted({f"{s.value} in {s.origin}" for s in settings})[:3])


def _add_to_model(
    model: startup.RegisteredModel, fields: dict[str, int], entry: Property, config: Config
) -> Fix | None:
    values = " and ".join(f"{name} {value}" for name, value in fields.items())
    summary = f"gave {shown(model.name)} {values}, from {shown(entry.name)}"
    path = [] if model.load.in_snapshot else [model.name, model.version]
    node = model.load.in_snapshot or config.root("models")
    while node and path and path[0] in node.fields:
        node = node.fields[path.pop(0)]
    nested: dict[str, object] = dict(fields)
    for name in reversed(path):
        nested = {name: nested}
    if not node and "models" not in config.in_effect:
        return edits.add_line(entry.whole, f"models={edits.as_json(nested)}", summary)
    is_open = node and isinstance(node.value, dict) and not nested.keys() & node.fields.keys()
    return edits.add_fields(node, nested, summary) if node and is_open else None
