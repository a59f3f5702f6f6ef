"""Reads and writes long JSON a piece at a time.

One call of `json` holds the GIL until it is done, which would stall a server's other threads for
seconds. It also cannot stop when a request passes a limit.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from json import JSONDecodeError
from typing import Any, Callable

from surehand.core.protocol.messages import dump_json
from surehand.core.protocol.vectors import is_vector
from surehand.core.schema.text import (
    DECODER,
    MAX_NESTING,
    ExtraData,
    check_nesting,
    parse_json,
    too_deep,
)

LONG = 1 << 18
"""The length from which JSON is read in pieces. Anything shorter parses in milliseconds."""

Place = tuple[Any, ...]
"""The keys that lead to a value, with None for each step into a list."""
Check = Callable[[Place, int, Any], None]
"""Called as a list or object grows, with its members' place, their count, and its parent.

It raises to stop the parse. The place of an object's members ends in `...`.
"""

_NARROWEST, _WIDEST = 1 << 8, 1 << 16
_ANSWERS_IN_PIECE = 64
_SPACE = re.compile(r"[ \t\n\r]{0,65536}")


@cache
def _run_pattern() -> re.Pattern[str]:
    """Match a run of whole members, up to the last comma or to their closing bracket.

    The pattern only pairs quotes and brackets. Text can match in one way only, so matching takes
    linear time.
    """
    plain, string = r'[^"\[\]{}]*', r'"[^"\\]*(?:\\.[^"\\]*)*"'
    members = f"{plain}(?:{string}{plain})*"
    for _ in range(MAX_NESTING):
        members = rf"{plain}(?:(?:{string}|[\[{{]{members}[\]}}]){plain})*"
    return re.compile(members + r"(?=[,\]}])", re.DOTALL)


def parse_request(text: str, check: Check) -> Any:
    """Parse like `parse_json`, but let `check` refuse a long text before all of it is read."""
    return parse_json(text, _IncrementalParser(check).document if len(text) >= LONG else None)


class _IncrementalParser:
    def __init__(self, check: Check) -> None:
        self._check = check
        self._text = ""
        self._at = 0
        self._window = _WIDEST

    def document(self, text: str) -> Any:
        self._text = text
        document = self._value((), None)
        if self._peek():
            raise ExtraData(self._text, self._at)
        return document

    def _value(self, place: Place, holder: Any) -> Any:
        opener = self._peek()
        if opener not in ("[", "{"):
            value, self._at = DECODER.raw_decode(self._text, self._at)
            return value
        if len(place) >= MAX_NESTING:
            raise too_deep()
        self._at += 1
        members: Any = [] if opener == "[" else {}
        closer, inside = ("]", (*place, None)) if opener == "[" else ("}", (*place, ...))
        while not self._take(closer):
            if members and not self._take(","):
                raise self._error("Expecting ',' delimiter")
            if self._add_run(members, opener, closer, len(place)):
                self._window = min(self._window * 2, _WIDEST)
            else:
                # Shrink the window, or every level around one long value would scan it again.
                start, self._window = self._at, _NARROWEST
                self._add_one(members, place)
                room = 2 * (self._at - start)  # Leave room for a next member of similar length.
                self._window = room if _NARROWEST < room < _WIDEST else _NARROWEST
            self._check(inside, len(members), holder)
        return members

    def _add_run(self, members: Any, opener: str, closer: str, depth: int) -> bool:
        """Parse as many members as fit in the window. Return False if not even one fits."""
        found = _run_pattern().match(self._text, self._at, self._at + self._window)
        if not found or not found[0].strip():
            return False
        try:
            run = DECODER.decode(opener + found[0] + closer)
        except JSONDecodeError as error:
            raise JSONDecodeError(error.msg, self._text, self._at + error.pos - 1) from None
        if depth + found[0].count("[") + found[0].count("{") >= MAX_NESTING:
            check_nesting(run, MAX_NESTING - depth)
        (members.extend if opener == "[" else members.update)(run)
        self._at = found.end()
        return True

    def _add_one(self, members: Any, place: Place) -> None:
        if isinstance(members, list):
            members.append(self._value((*place, None), members))
            return
        if self._peek() != '"':
            raise self._error("Expecting property name enclosed in double quotes")
        key = self._value(place, members)
        if not self._take(":"):
            raise self._error("Expecting ':' delimiter")
        members[key] = self._value((*place, key), members)

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _peek(self) -> str:
        while (space := _SPACE.match(self._text, self._at)) and space.end() > self._at:
            self._at = space.end()
        return self._text[self._at : self._at + 1]

    def _error(self, problem: str) -> JSONDecodeError:
        return JSONDecodeError(problem, self._text, self._at)


def dump_pieces(pieces: Iterable[list[Any]]) -> bytes:
    """Write the values of all the pieces as one JSON list."""
    return b"[%b]" % b",".join(dump_json(piece)[1:-1] for piece in pieces)


def dump_answers(answers: list[Any]) -> bytes:
    if answers and is_vector(answers[0]):
        return b"[%b]" % b",".join(map(dump_json, answers))
    step = _ANSWERS_IN_PIECE
    if len(answers) <= step:
        return dump_json(answers)
    return dump_pieces(answers[at : at + step] for at in range(0, len(answers), step))
