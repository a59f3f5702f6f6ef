"""Rules for `model-config.yaml`, inside an archive or not."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from surehand.check.context import LintContext
from surehand.check.findings import Finding, Fix
from surehand.check.redaction import is_secret, masked, shown
from surehand.check.rules.registry import Findings, yaml_rule
from surehand.core.errors import SetupError, nearest
from surehand.core.model_config import MAX_FILE_BYTES, config_from_document
from surehand.core.settings import normalize_name
from surehand.torchserve_files.keys import INT, PROPERTIES, TORCHRUN_KEYS, YAML_KEYS, same_name
from surehand.torchserve_files.location import Location, Node
from surehand.torchserve_files.model_yaml import ModelYaml

_STOPS = "TorchServe stops as it loads the model"
_WANTED = {
    int: "a whole number",
    bool: "true or false",
    list: "a list of whole numbers",
    dict: "a mapping",
    str: "text",
}
_KEY = re.compile(r"""[\[(]["']([^"'\n]*)(?=["'])""")
_BY_LOWER = {name.lower(): name for name in YAML_KEYS}


@yaml_rule
def readable(yaml: ModelYaml, _: LintContext) -> Findings:
    source = yaml.source
    if error := yaml.error:
        place = (
            Location(source)
            if error.offset is None
            else Location(source, error.offset, error.offset + 1)
        )
        problem = error.problem
        if not place.line or is_secret(place.whole_lines.text):
            problem = re.sub(r"'[^']{3,}'", "...", problem)
        problem, _stop, remedy = masked(problem).partition(". ")
        help = remedy.rstrip(".") or "mend it at the mark"
        effect = "TorchServe goes on without its settings, and each worker dies reading it"
        yield Finding("syntax", place, problem.rstrip("."), effect, help, is_error=True)
    elif yaml.is_utf8 and not yaml.root:
        help = "write minWorkers: 1 and maxWorkers: 1, or pack without --config-file"
        effect = "packed with --config-file, it stops TorchServe with a NullPointerException"
        yield Finding(
            "empty-yaml", Location(source), "it has no settings", effect, help, is_fatal=True
        )
    elif yaml.root and not (isinstance(yaml.document, dict) and _has_text_keys(yaml.document)):
        help = 'write "key: value" lines, with a space after the colon and a word for the key'
        yield Finding(
            "syntax", yaml.root.place, "it is not a mapping of names", _STOPS, help, is_fatal=True
        )


def _has_text_keys(document: dict[object, object]) -> bool:
    return all(isinstance(key, str) for key in document)


def _is_for_surehand(yaml: ModelYaml, context: LintContext) -> bool:
    owner = next((archive for archive in context.archives if archive.yaml is yaml), None)
    if owner:
        return owner.is_surehand
    return any(nearest(name, ["surehand"], cutoff=0.8) for name in yaml.fields)


@yaml_rule
def repeated(yaml: ModelYaml, context: LintContext) -> Findings:
    is_refused = _is_for_surehand(yaml, context)
    for earlier, later in yaml.repeated:
        effect = "surehand refuses the file" if is_refused else "the last one wins"
        message = f"{shown(earlier.text)} is given again on line {later.line}"
        yield Finding("overridden", earlier, message, effect, "keep one", is_error=is_refused)


@yaml_rule
def types(yaml: ModelYaml, _: LintContext) -> Findings:
    yield from _types_of(yaml.fields, YAML_KEYS)
    if torchrun := yaml.fields.get("torchrun"):
        yield from _types_of(torchrun.fields, TORCHRUN_KEYS)


def _types_of(fields: dict[str, Node], kinds: Mapping[str, type | tuple[str, ...]]) -> Findings:
    for name, node in fields.items():
        if (kind := kinds.get(name)) and not _is_a(node.value, kind):
            wanted = " or ".join(kind) if isinstance(kind, tuple) else _WANTED[kind]
            text = node.value.strip() if isinstance(node.value, str) else ""
            is_quoted = (kind is int and INT.accepts(text)) or (
                kind is bool and text in ("true", "false")
            )
            plain = str(int(text)) if is_quoted and kind is int else text
            fix = Fix(f"unquoted {name}", node.place, plain)
            yield Finding(
                "bad-value",
                node.place if node.place.text else node.key,
                f"{name} must be {wanted}, not {'text' if is_quoted else shown(node.place.text)}",
                "TorchServe logs a warning and goes on without it",
                "remove the quotes" if is_quoted else f"make it {wanted}",
                fix if is_quoted and node.place.text[0] in "\"'" else None,
                is_error=node.value is not None,
            )


def _is_a(value: object, kind: type | tuple[str, ...]) -> bool:
    if isinstance(kind, tuple):
        return isinstance(value, str) and value.lower() in (*kind, "")
    if isinstance(value, list):
        return kind is list and all(_is_a(each, int) for each in value)
    return type(value) is kind and not (isinstance(value, int) and abs(value) >= 2**31)


@yaml_rule
def ignored_keys(yaml: ModelYaml, context: LintContext) -> Findings:
    """Report only keys that resemble TorchServe's, since any other may be the handler's."""
    is_for_surehand = _is_for_surehand(yaml, context)
    effect = "TorchServe ignores it, and leaves it to the handler"
    meanings = {name: same_name(name, YAML_KEYS) for name in yaml.fields}
    spellings, read_by_code = Counter(meanings.values()), _keys_read_by_code(yaml, context)
    for name, node in yaml.fields.items():
        if name in YAML_KEYS or name in read_by_code:
            continue
        help, fix = "", None
        if meant := meanings[name]:
            is_taken = spellings[meant] > 1
            help = f"write {meant}"
            fix = None if is_taken else Fix(f"renamed {shown(name)} to {meant}", node.key, meant)
        elif name in PROPERTIES and "_" in name:
            help = "move it to config.properties"
        elif near := nearest(name, _BY_LOWER, cutoff=0.85):
            help = f"did you mean {_BY_LOWER[near]}?"
        if help and not (is_for_surehand and _refusal({name: yaml.document.get(name)})):
            message = f"TorchServe has no key {shown(name)}"
            yield Finding("ignored-key", node.key, message, effect, help, fix)
    for name, node in yaml.fields["torchrun"].fields.items() if "torchrun" in yaml.fields else ():
        if name not in TORCHRUN_KEYS:
            message, help = (
                f"torchrun has no key {shown(name)}",
                f"it has {', '.join(TORCHRUN_KEYS)}",
            )
            yield Finding("ignored-key", node.key, message, "TorchServe ignores it", help)


def _keys_read_by_code(yaml: ModelYaml, context: LintContext) -> set[str]:
    texts = [m.source.text for a in context.archives if a.yaml is yaml for m in a.code.modules]
    for file in yaml.source.path.parent.glob("*.py") if yaml.source.path else ():
        if file.is_file() and file.stat().st_size <= MAX_FILE_BYTES:
            texts += [file.read_text("latin-1")]
    return {key for text in texts if "model_yaml_config" in text for key in _KEY.findall(text)}


@yaml_rule
def unpaired_worker_count(yaml: ModelYaml, context: LintContext) -> Findings:
    least, most = (yaml.fields.get(name) for name in ("minWorkers", "maxWorkers"))
    given = [node for node in (least, most) if node]
    is_for_pack = yaml.source.path and _is_for_surehand(yaml, context)  # `pack` adds the other.
    if not given or is_for_pack or not all(_is_a(node.value, int) for node in given):
        return
    effect = "TorchServe uses the two only as a pair, so it ignores what is here"
    if least and most and most.value < max(1, least.value):
        message = f"maxWorkers ({most.value}) is below minWorkers ({max(1, least.value)})"
        yield Finding("worker-count", most.key, message, effect, "make the two equal")
    elif len(given) == 1:
        [node], other, fix = given, "maxWorkers" if least else "minWorkers", None
        line = node.key.whole_lines
        if least and node.key.start == line.start and node.place.end <= line.end:
            text = f"{yaml.source.line_end}maxWorkers: {max(1, node.value)}"
            fix = Fix("added maxWorkers", Location(yaml.source, line.end, line.end), text)
        message = f"{node.key.text} comes without {other}"
        yield Finding("worker-count", node.key, message, effect, f"add {other}", fix)


@yaml_rule
def surehand_settings(yaml: ModelYaml, context: LintContext) -> Findings:
    is_for_surehand = _is_for_surehand(yaml, context)
    effect = "surehand refuses the file, and the model does not load"
    if not is_for_surehand:
        effect = "TorchServe ignores it, but `surehand serve` refuses the archive"
    names = [name for name in yaml.fields if is_for_surehand or name == "surehand"]
    for node, problem in _refusals(yaml, names):
        message, _stop, remedy = masked(problem).partition(". ")
        help = remedy.rstrip(".") or "see the table of settings in the manual"
        yield Finding(
            "bad-value", node.key, message.rstrip("."), effect, help, is_error=is_for_surehand
        )


def _refusals(yaml: ModelYaml, names: list[str]) -> Iterator[tuple[Node, str]]:
    """If surehand refuses these keys, pass it each one alone, so that each error has a line."""
    if not (whole := _refusal({name: yaml.document.get(name) for name in names})):
        return
    is_found = False
    for name in names:
        node, value = yaml.fields[name], yaml.document.get(name)
        parts = [(node, value)] if name not in YAML_KEYS else []
        if normalize_name(name) == "surehand" and node.fields:
            parts = [(each, {key: value.get(key)}) for key, each in node.fields.items()]
        for part, given in parts:
            if problem := _refusal({name: given}):
                is_found = True
                yield part, problem
    if not is_found:  # The fault is in two keys together, or in one of TorchServe's.
        node = yaml.fields.get(whole.partition(":")[0], yaml.fields[names[0]])
        yield node, whole


def _refusal(document: dict[str, object]) -> str:
    try:
        config_from_document(document, "")
    except SetupError as error:
        return str(error).lstrip(": ")
    return ""
