"""The syntax of `java.util.Properties`. Libraries for it do not say where a character came from."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from surehand.torchserve_files.source import Location, SourceFile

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
    """Of the value."""
    offsets: Sequence[int]
    """Where in the source each character of the value starts."""
    ends: Sequence[int]

    @property
    def whole(self) -> Location:
        return Location(self.key.source, self.key.start, self.place.end)

    def locate(self, start: int, end: int) -> Location:
        """The place of `value[start:end]`."""
        first = self.offsets[start] if start < len(self.value) else self.place.end
        last = self.ends[min(end, len(self.value)) - 1] if end > start and self.value else first
        return Location(self.place.source, first, max(first, last))


def parse_properties(source: SourceFile) -> Iterator[Property]:
    """In the file's order, repeated keys too. Java reads the bytes as Latin-1."""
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
    """The offsets of each line's characters, once continued lines are joined."""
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
