"""Reading and writing long JSON a piece at a time.

`json` holds the GIL until it is done, which would stall a server's other threads for seconds, and
it cannot stop at a limit.
"""

from __future__ import annotations

import json
import re
from typing import Any, Callable

from surehand.errors import RequestError
from surehand.protocol.messages import dump_json
from surehand.schema.text import check_nesting, parse_json

LONG = 1 << 18
"""Characters or bytes. Anything shorter is parsed within milliseconds."""

_SPACE = re.compile(r"[ \t\n\r]*")
_DECODER = json.JSONDecoder()
_PIECE = 64


def parse_request(text: str, check_count: Callable[[int], None]) -> Any:
    """As `parse_json`, calling `check_count` as a list of items grows."""
    if len(text) < LONG:
        return parse_json(text)
    try:
        document = _Reader(text, check_count).document()
    except RequestError:
        raise
    except (ValueError, RecursionError):
        return parse_json(text)  # For its account of what is wrong.
    check_nesting(document)
    return document


class _Reader:
    def __init__(self, text: str, check_count: Callable[[int], None]) -> None:
        self._text = text
        self._check_count = check_count
        self._at = 0

    def document(self) -> Any:
        document = self._object() if self._take("{") else self._items()
        if self._skip_space() != len(self._text):
            raise ValueError
        return document

    def _object(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        while self._has_more("}", members):
            key = self._value()
            if not isinstance(key, str) or not self._take(":"):
                raise ValueError
            members[key] = self._items() if key == "instances" else self._value()
        return members

    def _items(self) -> Any:
        if not self._take("["):
            return self._value()
        items: list[Any] = []
        while self._has_more("]", items):
            items.append(self._value())
            self._check_count(len(items))
        return items

    def _has_more(self, closer: str, so_far: object) -> bool:
        if self._take(closer):
            return False
        if so_far and not self._take(","):
            raise ValueError
        return True

    def _value(self) -> Any:
        value, self._at = _DECODER.raw_decode(self._text, self._skip_space())
        return value

    def _take(self, mark: str) -> bool:
        found = self._text.startswith(mark, self._skip_space())
        self._at += found
        return found

    def _skip_space(self) -> int:
        space = _SPACE.match(self._text, self._at)
        self._at = space.end() if space else self._at
        return self._at


def dump_answers(answers: list[Any]) -> bytes:
    pieces = (dump_json(answers[at : at + _PIECE])[1:-1] for at in range(0, len(answers), _PIECE))
    return b"[" + b",".join(pieces) + b"]"
