"""Rules for the files' encoding, and for escapes and line continuations."""

from __future__ import annotations

import codecs
import re
from contextlib import suppress

from surehand.check import edits
from surehand.check.context import LintContext
from surehand.check.findings import Finding, Fix
from surehand.check.redaction import as_typed, shown
from surehand.check.rules.registry import Findings, config_rule, yaml_rule
from surehand.torchserve_files.keys import JSON, LAUNCHER_KEYS, PATH, PROPERTIES
from surehand.torchserve_files.location import Location, SourceFile, wide_encoding
from surehand.torchserve_files.model_yaml import ModelYaml
from surehand.torchserve_files.properties import Config

_BOM = codecs.BOM_UTF8.decode("latin-1")
_WINDOWS_PATH = re.compile(r"[\w:.]+\\[^\\u\s:=]")
_CONTINUED_BY_A_KEY = re.compile(r"(\\)(?:\r\n|\r|\n)[ \t]*(\w+)[ \t]*=")


def _not_utf8(source: SourceFile, effect: str, is_fatal: bool) -> Findings:
    content, wide = source.content, wide_encoding(source.content)
    place, text = Location(source), None
    try:
        content.decode()
    except UnicodeDecodeError as error:
        place = place if wide else Location(source, error.start, error.start)
    if wide or place.line:
        # The 8-bit encoding cannot be known, so convert only if all non-ASCII is in comments.
        is_plain = re.sub(r"(?m)^[ \t]*[#!].*", "", source.text.replace("\r", "\n")).isascii()
        with suppress(UnicodeError):
            text = content.decode(wide or "cp1252") if wide or is_plain else None
        yield Finding(
            "encoding",
            place,
            f"the file is saved as {wide[:6].upper()}" if wide else "this line is not UTF-8",
            effect,
            "save the file as UTF-8",
            None if text is None else edits.rewrite(source, text, "saved it as UTF-8"),
            is_error=True,
            is_fatal=is_fatal,
        )


@config_rule
def config_encoding(config: Config, _: LintContext) -> Findings:
    effect = "the torchserve command stops with a UnicodeDecodeError"
    if (wide_encoding(config.source.content) or "").endswith(("-le", "-be")):  # It has no BOM.
        effect = "TorchServe finds no key in it"
    return _not_utf8(config.source, effect, True)


@yaml_rule
def yaml_encoding(yaml: ModelYaml, _: LintContext) -> Findings:
    return _not_utf8(yaml.source, "the model does not load", False)


@config_rule
def byte_order_mark(config: Config, _: LintContext) -> Findings:
    if config.source.text.startswith(_BOM):
        lost = config.entries[0].name.removeprefix(_BOM) if config.entries else ""
        mark = Location(config.source, 0, len(_BOM))
        if lost in PROPERTIES:
            effect = f"Java reads it as part of the first key, so {lost} is ignored"
        else:
            effect = "Java reads it as part of the first line, and would ignore a key there"
        fix = Fix("removed the byte-order mark", mark, "")
        message = "the file starts with a byte-order mark (BOM)"
        help = "save it as UTF-8 without one"
        yield Finding("encoding", mark, message, effect, help, fix, is_error=lost in PROPERTIES)


@config_rule
def beyond_ascii(config: Config, _: LintContext) -> Findings:
    for name, entry in config.in_effect.items():
        is_misread = as_typed(entry.place.text) != entry.place.text
        is_free_text = name in PROPERTIES and not PROPERTIES[name].otherwise
        if is_misread and is_free_text and name not in LAUNCHER_KEYS:
            yield Finding(
                "encoding",
                entry.key,
                f"{name} has a character beyond ASCII",
                "Java reads the file as Latin-1, and gets other characters",
                r"write it as an escape, such as \u00e9, or type a plain one",
            )


@config_rule
def bad_escape(config: Config, _: LintContext) -> Findings:
    if place := config.bad_escape:
        yield Finding(
            "syntax",
            Location(place.source, place.start, place.start),  # The line may be part of a password.
            r"\u is not followed by four hexadecimal digits",
            r'TorchServe stops with "Malformed \uxxxx encoding"',
            r"write a backslash as \\, or use / in a path",
            is_fatal=True,
        )


@config_rule
def stray_backslashes(config: Config, _: LintContext) -> Findings:
    for entry in config.entries:
        whole, kind = entry.whole, PROPERTIES.get(entry.name)
        joined = _CONTINUED_BY_A_KEY.search(whole.source.text, whole.start, whole.end)
        if joined and joined[2] in PROPERTIES and not (kind is JSON and config.root(entry.name)):
            backslash = Location(whole.source, *joined.span(1))
            yield Finding(
                "stray-text",
                entry.key,
                f"{shown(entry.name)} ends in a backslash",
                f"Java joins the next line to it, so {joined[2]} is never set",
                "remove the backslash",
                Fix(f"removed the backslash before {joined[2]}", backslash, ""),
                is_error=True,
            )
        elif (
            kind is PATH
            and entry.name not in LAUNCHER_KEYS
            and _WINDOWS_PATH.match(entry.place.text)
        ):
            effect = f"Java takes each for an escape, and reads {shown(entry.value)}"
            message = f"{entry.name} has single backslashes"
            yield Finding("stray-text", entry.place, message, effect, r"write / or \\")


@config_rule
def hidden_from_the_launcher(config: Config, _: LintContext) -> Findings:
    for entry in filter(None, map(config.in_effect.get, LAUNCHER_KEYS)):
        separator = Location(entry.key.source, entry.key.end, entry.place.start)
        if entry.value and "=" not in separator.text:
            effect = "the torchserve command reads this key itself, and only as key=value"
            if entry.name == "model_store":
                effect += ", so it asks for --model-store"
            yield Finding(
                "ignored-key",
                entry.key,
                f'{entry.name} has no "=" after it',
                effect,
                f"write {entry.name}=...",
                Fix(f'put "=" after {entry.name}', separator, "="),
            )
