"""JSON as TorchServe's Gson reads it: with single quotes, bare words, `=` and comments allowed."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from surehand.torchserve_files.location import Location, Node

_MAX_DEPTH = 50
_SPACE = re.compile(r"(?:[ \t\r\n]+|(?:#|//)[^\r\n]*|/\*.*?\*/)*", re.DOTALL)
_QUOTED = re.compile(r"""\"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""", re.DOTALL)
_BARE = re.compile(r"""[^/\\;#={}\[\]:, \t\f\r\n"'][^/\\;#={}\[\]:, \t\f\r\n]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPES = dict(zip("tbnrf\n'\"\\/", "\t\b\n\r\f\n'\"\\/"))
_WORDS = {"true": True, "false": False, "null": None}


class BadJson(ValueError):
    def __init__(self, problem: str, place: Location) -> None:
        super().__init__(problem)
        self.place = place


@dataclass(frozen=True)
class Document:
    root: Node
    repeated: list[tuple[Node, Node]]
    """Each mapping that has a key twice, paired with the earlier value."""


def parse_json(text: str, locate: Callable[[int, int], Location]) -> Document:
    reader = _Reader(text, locate)
    root = reader.value(0)
    reader.at = len(text) - len(text[reader.at :].lstrip(" \t\r\n"))
    if reader.at < len(text):
        raise BadJson("there is more after its end", locate(reader.at, len(text)))
    return Document(root, reader.repeated)


class _Reader:
    def __init__(self, text: str, locate: Callable[[int, int], Location]) -> None:
        self.text, self.locate, self.at = text, locate, 0
        self.repeated: list[tuple[Node, Node]] = []

    def value(self, depth: int, key: Location | None = None) -> Node:
        self._take(_SPACE)
        start = self.at
        if depth > _MAX_DEPTH:
            raise self._expected(f"at most {_MAX_DEPTH} levels")
        earlier: list[Node] = []
        if self._skip("{"):
            value: Any = self._mapping(depth + 1, earlier)
        elif self._skip("["):
            value = self._list(depth + 1)
        elif bare := self._take(_BARE):
            value = _bare_value(bare)
        else:
            value = self._quoted("a value")
        place = self.locate(start, self.at)
        node = Node(value, place, key or place)
        self.repeated += [(node, each) for each in earlier]
        return node

    def _mapping(self, depth: int, earlier: list[Node]) -> dict[str, Node]:
        fields: dict[str, Node] = {}
        while not self._skip("}"):
            if fields and not self._skip(",", ";"):
                raise self._expected('"," or "}"')
            self._take(_SPACE)
            start = self.at
            name = self._take(_BARE) or self._quoted("a name")
            key = self.locate(start, self.at)
            if not self._skip(":", "=>", "="):
                raise self._expected('":"')
            earlier += [fields[name]] if name in fields else []
            fields[name] = self.value(depth, key)
        return fields

    def _list(self, depth: int) -> list[Node]:
        items: list[Node] = []
        while not self._skip("]"):
            if items and not self._skip(",", ";"):
                raise self._expected('"," or "]"')
            self._take(_SPACE)
            if self.text.startswith((",", ";", "]"), self.at):
                gap = self.locate(self.at, self.at)
                items.append(Node(None, gap, gap))
            else:
                items.append(self.value(depth))
        return items

    def _quoted(self, wanted: str) -> str:
        start = self.at
        if not (quoted := self._take(_QUOTED)):
            is_open = self.text.startswith(('"', "'"), start)
            raise self._expected("this quote to be closed" if is_open else wanted)
        try:
            text = _ESCAPE.sub(
                lambda m: chr(int(m[1], 16)) if m[1] else _ESCAPES[m[2]], quoted[1:-1]
            )
        except KeyError:
            raise BadJson("it has an unknown escape", self.locate(start, self.at)) from None
        # Join each pair of \u escapes into the one character that it stands for.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.at)
        self.at = match.end() if match else self.at
        return match[0] if match else ""

    def _skip(self, *marks: str) -> bool:
        self._take(_SPACE)
        mark = next((mark for mark in marks if self.text.startswith(mark, self.at)), "")
        self.at += len(mark)
        return bool(mark)

    def _expected(self, what: str) -> BadJson:
        ending = " where it ends" if self.at >= len(self.text) else ""
        return BadJson(f"expected {what}{ending}", self.locate(self.at, self.at + 1))


def _bare_value(word: str) -> Any:
    if number := _NUMBER.fullmatch(word):
        return float(word) if number[2] or number[3] else int(word)
    return _WORDS.get(word.lower(), word)
