"""Rules for the JSON in `models` and `model_snapshot`: its syntax, shape and fields."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from surehand.check import edits
from surehand.check.context import LintContext
from surehand.check.findings import Finding, Fix
from surehand.check.redaction import shown
from surehand.check.rules.registry import Findings, config_rule
from surehand.core.errors import nearest
from surehand.torchserve_files import keys, startup
from surehand.torchserve_files.gson import BadJson, Document, parse_json
from surehand.torchserve_files.location import LINE_END, Location, Node, SourceFile
from surehand.torchserve_files.properties import (
    VARIABLE,
    BadEscape,
    Config,
    Property,
    parse_properties,
)

_STOPS = "TorchServe stops as it starts"
_TYPOS = {
    "no-break spaces": ("\xc2\xa0", " "),
    'comma before "}"': (r",(?=(?:\s|\\[\r\n])*\})", ""),
}
_ENTRY = '{"NAME": {"VERSION": {...}}}'


@config_rule
def broken_json(config: Config, _: LintContext) -> Findings:
    for key, error in config.json.items():
        if not isinstance(error, BadJson):
            continue
        entry, continuation = config.in_effect[key], config.continuation_lines[key]
        whole = Location(config.source, entry.key.start, [entry, *continuation][-1].place.end)
        if continuation:
            help = "put it on one line, or end its lines in a backslash with no space after it"
            if typos := _without_typos(_joined(whole)[1])[1]:
                help += f", and take out the {typos}"
            yield Finding(
                "multi-line-json",
                entry.key,
                f"{key} goes on past the end of its line",
                f"Java takes each further line for a key of its own, and {_STOPS}",
                help,
                on_one_line(whole, key),
                is_fatal=True,
            )
        else:
            place = error.place if error.place.end > error.place.start else entry.key
            message = f"{key} is not valid JSON: {error}"
            help, fix = _repair(entry, error)
            yield Finding("bad-json", place, message, _STOPS, help, fix, is_fatal=True)


def on_one_line(whole: Location, key: str) -> Fix | None:
    comments, joined = _joined(whole)
    summary = f"put {key} on one line"
    if not _is_valid_json(joined, key):
        joined, typos = _without_typos(joined)
        summary += f", without the {typos}"
    text = whole.source.line_end.join([*comments, joined])
    return Fix(summary, whole, text) if _is_valid_json(joined, key) else None


def _joined(whole: Location) -> tuple[list[str], str]:
    """Split an entry that spans lines into its comment lines, and the rest joined as one line."""
    lines = [line.strip(" \t\f") for line in LINE_END.split(whole.text)]
    comments = [line for line in lines if line.startswith(("#", "!"))]
    joined = "".join(
        line.removesuffix("\\").rstrip(" \t") for line in lines if line not in comments
    )
    return comments, joined


def _without_typos(text: str) -> tuple[str, str]:
    """Return the text without common typos, and a description of those removed."""
    typos = []
    for typo, (pattern, plain) in _TYPOS.items():
        text, count = re.subn(pattern, plain, text)
        if count:
            typos.append(typo)
    return text, " and ".join(typos)


def _is_valid_json(line: str, key: str) -> bool:
    try:
        [entry] = parse_properties(SourceFile("", line))
        return entry.name == key and bool(parse_json(entry.value, entry.locate).root.fields)
    except (BadJson, BadEscape, ValueError):
        return False


def _repair(entry: Property, error: BadJson) -> tuple[str, Fix | None]:
    head, tail = (
        Location(entry.key.source, *span)
        for span in ((entry.key.start, error.place.start), (error.place.start, entry.place.end))
    )
    if tail.text.startswith(("#", "//")) and not LINE_END.search(tail.text):
        text = f"# {tail.text.lstrip('#/ ')}{head.source.line_end}{head.text.rstrip(' ')}"
        return "give the comment a line of its own", Fix("moved a comment up", entry.whole, text)
    if not entry.value:
        return "remove the line", edits.comment_out(entry.whole, f"commented out {entry.name}")
    text, what = _without_typos(entry.whole.text)
    if what and _is_valid_json(text, entry.name):
        return f"take out the {what}", Fix(
            f"took the {what} out of {entry.name}", entry.whole, text
        )
    return "mend it at the mark", None


def _bad_shape(node: Node, message: str, help: str) -> Finding:
    return Finding("bad-json", node.key, message, _STOPS, help, is_fatal=True)


@config_rule
def shape(config: Config, _: LintContext) -> Findings:
    snapshot, tables = config.root("model_snapshot"), [config.root("models")]
    if snapshot and "models" not in snapshot.fields:
        help = f'write {{"name": "startup.cfg", "modelCount": 1, "models": {_ENTRY}}}, unquoted'
        yield _bad_shape(snapshot, 'model_snapshot has no "models"', help)
    tables += [startup.snapshot_models(config)]
    for table in filter(None, tables):
        for node in (table, *table.fields.values()):
            if not all(isinstance(each.value, dict) for each in (node, *node.fields.values())):
                message = "models must have a level for the name and one for the version"
                yield _bad_shape(node, message, f"write {_ENTRY}, with no quotes around it")
                break


@config_rule
def repeated_names(config: Config, _: LintContext) -> Findings:
    for key, document in config.json.items():
        table = config.root(key) if key == "models" else startup.snapshot_models(config)
        maps = [table, *table.fields.values()] if table else []
        for mapping, earlier in document.repeated if isinstance(document, Document) else ():
            message = f"{shown(earlier.key.text.strip(chr(34)))} is given twice in {key}"
            if mapping in maps:
                yield _bad_shape(earlier, message, "keep one, with every version in it")
            else:
                yield Finding("overridden", earlier.key, message, "the last one wins", "keep one")


@config_rule
def fields(config: Config, _: LintContext) -> Findings:
    for *_name, node in startup.versions_in(config.root("models")):
        # TorchServe's manual shows these two fields here, although nothing reads them.
        known = {**keys.MODELS_FIELDS, "marName": keys.TEXT, "defaultVersion": keys.TEXT}
        yield from _fields_of(node, known, "models")
    if snapshot := config.root("model_snapshot"):
        yield from _fields_of(snapshot, keys.SNAPSHOT_TOP, "model_snapshot")
    for *_name, node in startup.versions_in(startup.snapshot_models(config)):
        yield from _fields_of(node, keys.SNAPSHOT_FIELDS, "model_snapshot")


def _fields_of(mapping: Node, known: Mapping[str, keys.ValueType], key: str) -> Findings:
    for name, node in mapping.fields.items():
        if name not in known:
            help, fix = _advice_for_field(name, node, mapping, known)
            message = f"{key} has no field {shown(name)}"
            yield Finding("ignored-key", node.key, message, "TorchServe ignores it", help, fix)
        elif not _is_readable(name, node, known[name], key):
            yield Finding(
                "bad-value",
                node.place,
                f"{name} must be {known[name].wanted}, not {shown(node.place.text.strip(chr(34)))}",
                known[name].otherwise or _STOPS,
                f"make it {known[name].wanted}",
                is_error=True,
                is_fatal=known[name] is not keys.BOOL,
            )


def _is_readable(name: str, node: Node, kind: keys.ValueType, key: str) -> bool:
    if kind is keys.JSON or (name != "marName" and kind is keys.TEXT):
        return True
    if node.value is None:
        return key == "model_snapshot" and name.endswith("Timeout")
    if kind is keys.INT:
        return startup.json_number(node) is not None
    text = node.value if isinstance(node.value, str) else node.place.text
    is_scalar = not isinstance(node.value, (dict, list))
    return is_scalar and (kind.accepts(text) or bool(VARIABLE.search(text)))


def _advice_for_field(
    name: str, node: Node, mapping: Node, known: Mapping[str, keys.ValueType]
) -> tuple[str, Fix | None]:
    if meant := keys.same_name(name, known):
        fix = Fix(f"renamed {shown(name)} to {meant}", node.key, json.dumps(meant))
        is_taken = sum(keys.same_name(each, [meant]) == meant for each in mapping.fields) > 1
        return f"write {meant}", None if is_taken else fix
    if meant := keys.same_name(name, keys.YAML_KEYS):
        return f"set {meant} in the archive's model-config.yaml", None
    by_lower = {each.lower(): each for each in known}
    near = nearest(name, by_lower)
    return f"did you mean {by_lower[near]}?" if near else f"the fields are {', '.join(known)}", None


@config_rule
def required_fields(config: Config, context: LintContext) -> Findings:
    yamls = {load.in_snapshot: load.archive.yaml for load in context.loads if load.archive}
    table = startup.snapshot_models(config)
    for name, _, node in startup.versions_in(table):
        if table and (missing := [f for f in keys.SNAPSHOT_REQUIRED if f not in node.fields]):
            usual = startup.settings_of(config, node, yamls.get(node), startup.Machine(1, 0, 0))
            values: dict[str, object] = {field: usual[field].value for field in usual}
            values["maxWorkers"] = (
                startup.json_number(node.fields.get("minWorkers")) or values["maxWorkers"]
            )
            values["defaultVersion"] = len(table.fields[name].fields) == 1
            added = {field: values[field] for field in missing if field in values}
            summary = f"gave {shown(name)} {edits.as_json(added)}"
            yield Finding(
                "missing-field",
                node.key,
                f"{shown(name)} in model_snapshot lacks {', '.join(missing)}",
                "TorchServe stops with a NullPointerException",
                f"add {'it' if len(missing) == 1 else 'them'}",
                edits.add_fields(node, added, summary) if "marName" not in missing else None,
                is_fatal=True,
            )


@config_rule
def model_count(config: Config, _: LintContext) -> Findings:
    snapshot, table = config.root("model_snapshot"), startup.snapshot_models(config)
    count = len(list(startup.versions_in(table)))
    if not (snapshot and table and count):
        return
    node = snapshot.fields.get("modelCount")
    stated = startup.json_number(node) if node else 0
    if isinstance(stated, int) and stated not in (count, len(table.fields)):
        summary = f"set modelCount to {count}"
        yield Finding(
            "model-count",
            node.place if node else config.in_effect["model_snapshot"].key,
            f"modelCount is {stated if node else 'missing'}, and the snapshot lists {count}",
            "TorchServe loads those listed" if stated > 0 else "TorchServe loads no model at all",
            f"make it {count}",
            Fix(summary, node.place, str(count))
            if node
            else edits.add_fields(snapshot, {"modelCount": count}, summary),
            is_error=stated <= 0,
        )
