"""The reader of `config.properties`, which has the syntax of `java.util.Properties`.

It is not a library's parser, because `check` must know where each character came from in order to
point at it and fix it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.torchserve_files.gson import BadJson, Document, parse_json
from surehand.torchserve_files.keys import (
    INT,
    JSON_KEYS,
    MMS_ONLY,
    MMS_PROPERTIES,
    PROPERTIES,
    variable_for,
)
from surehand.torchserve_files.location import Location, Node, SourceFile, wide_encoding

_LINE = re.compile(r"[ \t\f]*([^\r\n]*)(?:\r\n|\r|\n|\Z)")
_KEY = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?[ \t\f]*", re.DOTALL)
_CHARACTER = re.compile(r"\\u([0-9a-fA-F]{4})|\\(.)|.", re.DOTALL)
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


class BadEscape(ValueError):
    def __init__(self, place: Location) -> None:
        self.place = place


@dataclass(frozen=True, eq=False)
class Property:
    name: str
    value: str
    key: Location
    place: Location
    """The location of the value."""
    offsets: Sequence[int]
    """The offset in the source at which each character of the value starts."""
    ends: Sequence[int]
    is_substituted: bool = False
    """Whether a variable gave some of the value. Every offset then stands for all of it."""

    @property
    def whole(self) -> Location:
        return Location(self.key.source, self.key.start, self.place.end)

    def locate(self, start: int, end: int) -> Location:
        """The location of `value[start:end]` in the source."""
        first = self.offsets[start] if start < len(self.value) else self.place.end
        last = self.ends[min(end, len(self.value)) - 1] if end > start and self.value else first
        return Location(self.place.source, first, max(first, last))


def parse_properties(source: SourceFile) -> Iterator[Property]:
    """Yield every entry in the file's order, including repeated keys."""
    for offsets in _logical_lines(source.text):
        line = "".join(source.text[offset] for offset in offsets)
        head = _KEY.match(line)
        assert head, "every part of the pattern is optional"
        name, _, key_ends = _unescape(source, head[1], offsets)
        value, starts, ends = _unescape(source, line[head.end() :], offsets[head.end() :])
        key = Location(source, offsets[0], key_ends[-1] if name else offsets[0])
        end = offsets[-1] + 1
        yield Property(
            name, value, key, Location(source, starts[0] if value else end, end), starts, ends
        )


def _logical_lines(text: str) -> Iterator[list[int]]:
    """Yield the offsets of each line's characters, after joining lines that end in a backslash."""
    offsets: list[int] = []
    for line in _LINE.finditer(text):
        if not offsets and line[1].startswith(("#", "!")):
            continue
        continues = (len(line[1]) - len(line[1].rstrip("\\"))) % 2
        offsets += range(line.start(1), line.end(1) - continues)
        if offsets and not continues:
            yield offsets
            offsets = []


def _unescape(
    source: SourceFile, text: str, offsets: list[int]
) -> tuple[str, list[int], list[int]]:
    characters, starts, ends = [], [], []
    for match in _CHARACTER.finditer(text):
        starts.append(offsets[match.start()])
        ends.append(offsets[match.end() - 1] + 1)
        if match[2] == "u":
            raise BadEscape(Location(source, starts[-1], ends[-1]))
        escaped = chr(int(match[1], 16)) if match[1] else _ESCAPES.get(match[2], match[2])
        characters.append(escaped or match[0])
    return "".join(characters), starts, ends


VARIABLE = re.compile(r"\$\$([^$]+[^$])\$\$")
_MAX_ENTRIES = 10_000
_JSON_FRAGMENT = re.compile(r"""["'{}\[\],]""")


@dataclass
class Config:
    """A parsed config.properties."""

    source: SourceFile
    entries: list[Property] = field(default_factory=list)
    """Every entry in the file, in order."""
    bad_escape: Location | None = None
    in_effect: dict[str, Property] = field(default_factory=dict)
    """The last entry for each key, or the `TS_*` variable that overrides it."""
    json: dict[str, Document | BadJson] = field(default_factory=dict)
    continuation_lines: dict[str, list[Property]] = field(default_factory=dict)
    """For each key with broken JSON, the following entries that look like the rest of it."""

    def text(self, key: str, default: str = "") -> str:
        return self.in_effect[key].value if key in self.in_effect else default

    def is_on(self, key: str, default: bool = False) -> bool:
        return self.text(key, str(default)).lower() == "true"

    def root(self, key: str) -> Node | None:
        document = self.json.get(key)
        return document.root if isinstance(document, Document) else None

    @property
    def is_readable(self) -> bool:
        return not (self.bad_escape or wide_encoding(self.source.content))

    @property
    def loads_models(self) -> bool:
        return bool(self.text("load_models")) or "model_snapshot" in self.in_effect

    @property
    def lists_models(self) -> bool:
        """Whether the config names each archive to load, as opposed to loading the whole store."""
        is_all = self.text("load_models").lower() in ("", "all")
        return "model_snapshot" in self.in_effect or not is_all

    @property
    def is_for_mms(self) -> bool:
        """Whether it has a key only for Multi Model Server, and no key only for TorchServe."""
        given = {entry.name for entry in self.entries}
        return bool(given & set(MMS_ONLY)) and given & PROPERTIES.keys() <= MMS_PROPERTIES

    @property
    def is_for_kserve(self) -> bool:
        return self.text("model_store").startswith("/mnt/models")


def parse_config(content: bytes, path: Path, substitute: bool = False, trim: bool = True) -> Config:
    """Parse a config. `substitute` replaces each `$$VARIABLE$$` that is set in this process.

    With `trim`, it also drops the spaces around a number, on which TorchServe would fail.
    """
    config = Config(SourceFile(str(path), content.decode("latin-1"), "latin-1", path))
    if wide_encoding(content):
        return config
    try:
        for entry in parse_properties(config.source):
            config.entries.append(_filled_in(entry, trim) if substitute else entry)
            if len(config.entries) > _MAX_ENTRIES:
                raise SetupError(f"{path} has over {_MAX_ENTRIES:,} keys, too many for a config.")
    except BadEscape as error:
        config.bad_escape = error.place
    config.in_effect = {entry.name: entry for entry in config.entries}
    if config.text("load_models").count(",") > _MAX_ENTRIES:
        raise SetupError(f"{path} loads over {_MAX_ENTRIES:,} models, too many to check.")
    if config.is_on("enable_envvars_config"):
        config.in_effect.update(_from_environment(config))
    for key in JSON_KEYS:
        if (given := config.in_effect.get(key)) and not given.value.startswith("$$"):
            try:
                config.json[key] = parse_json(given.value, given.locate)
            except BadJson as error:
                config.json[key] = error
                config.continuation_lines[key] = _continuation_lines(
                    config.entries[config.entries.index(given) + 1 :]
                )
    return config


def variable_value(name: str, default: str | None = None) -> str | None:
    """Read an environment variable whose name comes from a config, and so may be any text."""
    try:
        return os.environ.get(name, default)
    except UnicodeEncodeError:  # An escape such as \ud800 gives half of a surrogate pair.
        return default


def _filled_in(entry: Property, trim: bool) -> Property:
    if entry.name not in PROPERTIES:
        return entry
    value = VARIABLE.sub(lambda match: variable_value(match[1], match[0]) or "", entry.value)
    if trim and PROPERTIES[entry.name] is INT:
        value = value.strip()
    if value == entry.value:
        return entry
    starts, ends = ([at] * len(value) for at in (entry.place.start, entry.place.end))
    return replace(entry, value=value, offsets=starts, ends=ends, is_substituted=True)


def _from_environment(config: Config) -> dict[str, Property]:
    entries = {}
    for key in PROPERTIES:
        variable = variable_for(key)
        if key == "allowed_urls" and not config.is_on("use_env_allowed_urls"):
            continue
        if variable and variable in os.environ:
            source = SourceFile("the environment", f"{variable}={os.environ[variable]}")
            start, end = len(variable) + 1, len(source.text)
            places = Location(source, 0, start - 1), Location(source, start, end)
            offsets = range(start, end), range(start + 1, end + 1)
            entries[key] = Property(key, os.environ[variable], *places, *offsets)
    return entries


def _continuation_lines(following: list[Property]) -> list[Property]:
    for count, entry in enumerate(following):
        if not _JSON_FRAGMENT.match(entry.name):
            return following[:count]
    return following
