"""Rules for values in `config.properties` that TorchServe does not read as they were meant."""

from __future__ import annotations

import os
import re

from surehand.check import edits
from surehand.check.context import LintContext
from surehand.check.findings import Finding, Fix
from surehand.check.redaction import is_secret, shown
from surehand.check.rules.registry import Findings, config_rule
from surehand.torchserve_files import keys
from surehand.torchserve_files.keys import PROPERTIES, ValueType
from surehand.torchserve_files.layout import working_dirs
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.properties import VARIABLE, Config, Property, variable_value

_SPACE = r"(?:[ \t\f]|\xc2\xa0)"
_COMMENT = re.compile(rf"(?<![ \t\f\xa0]){_SPACE}+(#|//|;)")
_QUOTE = r"""(?:["']|\xe2\x80[\x98\x99\x9c\x9d])"""
_QUOTED = re.compile(rf"""{_QUOTE}([^"']*){_QUOTE}""")
_SPLIT_INTO_WORDS = ("vmargs", "cpu_launcher_args", "system_metrics_cmd")


@config_rule
def values(config: Config, context: LintContext) -> Findings:
    for name, entry in config.in_effect.items():
        kind = PROPERTIES.get(name, keys.JSON)
        if kind is keys.JSON or VARIABLE.search(entry.value):
            continue
        if kind is keys.ENVELOPE and any(model.is_surehand for model in context.models):
            continue  # No value is right, so the rule for envelopes says to remove the key.
        start, end, strays = without_strays(entry)
        is_free_text = not kind.otherwise
        if strays and (is_free_text or not kind.accepts(entry.value)):
            yield _stray_text(entry, kind, start, end, strays)
        elif not kind.accepts(entry.value):
            yield Finding(
                "bad-value",
                entry.place if entry.value else entry.key,
                f"{name} must be {kind.wanted}, not {shown(entry.value)}",
                kind.otherwise,
                f"make it {kind.wanted}" + ("" if entry.value else ", or remove the line"),
                is_error=True,
                is_fatal=kind.is_fatal,
            )


def without_strays(entry: Property) -> tuple[int, int, list[str]]:
    """Return the start and end of the intended value, and the kinds of stray text around it."""
    value, strays = entry.value, []
    if comment := _COMMENT.search(value):
        value, strays = value[: comment.start()], ["a comment"]
    trimmed = value.replace("\xc2\xa0", "  ").rstrip(" \t\f")
    is_stripped = entry.name in (*keys.LAUNCHER_KEYS, *_SPLIT_INTO_WORDS) or "cors_" in entry.name
    if len(trimmed) < len(value) and not is_stripped:
        strays.append("trailing spaces")
    start, end = len(trimmed) - len(trimmed.lstrip(" ")), len(trimmed)
    if start:
        strays.append("a space in front")
    if quoted := _QUOTED.fullmatch(value, start, end):
        return *quoted.span(1), [*strays, "quotes"]
    return start, end, strays


def _stray_text(
    entry: Property, kind: ValueType, start: int, end: int, strays: list[str]
) -> Finding:
    what, is_hidden = " and ".join(strays), is_secret(entry.name)
    effect = f"Java reads it as {'part of the secret' if is_hidden else shown(entry.value)}"
    fix = None
    if not is_hidden:
        comment = _COMMENT.search(entry.value)
        above = (
            f"# {entry.locate(comment.end(), len(entry.value)).text.strip(' ')}" if comment else ""
        )
        source = entry.key.source
        head = source.text[entry.key.start : entry.place.start]
        line = head + entry.locate(start, end).text
        if above:
            above = re.sub(r"[\r\n]+", " ", above) + source.line_end
        fix = Fix(f"took {what} out of {entry.name}'s value", entry.whole, above + line)
    help = "give the value alone"
    if "a comment" in strays:
        help += ", and the comment a line of its own"
    return Finding(
        "stray-text",
        entry.key if is_hidden else entry.place,
        f"{entry.name} has {what} in its value",
        f"{effect}, and {kind.otherwise}" if kind.otherwise else effect,
        help,
        fix,
        is_error=bool(kind.otherwise) or entry.name == "load_models",
        is_fatal=kind.is_fatal,
    )


@config_rule
def unset_variables(config: Config, _: LintContext) -> Findings:
    for entry in config.in_effect.values():
        for match in VARIABLE.finditer(entry.value):
            is_named = match[1].isupper() or not is_secret(entry.name)
            if variable_value(match[1]) is None:
                yield Finding(
                    "unset-variable",
                    entry.key,
                    f"the variable {shown(match[1]) if is_named else 'in $$...$$'} is not set here",
                    'without it, TorchServe stops with "Invalid Environment Variable"',
                    "make sure that it is set where TorchServe starts",
                )


@config_rule
def given_again(config: Config, _: LintContext) -> Findings:
    for entry in config.entries:
        winner = config.in_effect[entry.name]
        if entry.name not in PROPERTIES or winner.value == entry.value:
            continue
        if winner.key.source is config.source:
            message = f"{entry.name} is given again on line {winner.key.line}"
            fix = edits.comment_out(entry.whole, f"commented out the earlier {entry.name}")
            yield Finding("overridden", entry.key, message, "the last one wins", "keep one", fix)
        else:
            message = f"{entry.name} is overridden by the variable {winner.key.text}"
            effect = "enable_envvars_config lets TS_* variables win over this file"
            yield Finding("overridden", entry.key, message, effect, "unset it, or remove this line")


@config_rule
def old_snapshot(config: Config, _: LintContext) -> Findings:
    path = config.source.path
    if not path or path.name != "config.properties":
        return  # Any other name needs --ts-config, which makes TorchServe ignore snapshots.
    for home in working_dirs(path):
        folder = home / os.environ.get("LOG_LOCATION", "logs") / "config"
        if newest := max(folder.glob("[0-9]*.cfg"), default=None):
            yield Finding(
                "old-snapshot",
                Location(config.source),
                f"an earlier run left the snapshot {newest}",
                "started without --ts-config or --ncs, TorchServe reads that in place of this file",
                f"start it with --ts-config {path} --ncs, or delete {folder}",
            )
            return
