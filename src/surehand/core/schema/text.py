"""Decodes text and parses JSON, with limits, and with errors that say how to fix the request."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any, Callable

from surehand.core.errors import InvalidInput, TooLarge, quote

MAX_NESTING = 100
MAX_OBJECTS = 5_000_000
"""The limit on lists and objects. Each takes only 3 bytes to send, but 60 or more in memory."""

GZIP_MARK = b"\x1f\x8b"
# The decoder is not strict, because `"$(base64 FILE)"` puts real line breaks in a string.
DECODER = json.JSONDecoder(strict=False)

_ENCODINGS_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_TWO_LATIN_CHARACTERS = re.compile(rb"(?:[^\0]\0){2}|(?:\0[^\0]){2}")
# Python has these codecs, but they are not character sets, and punycode takes quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape"}
# This skips white space, any byte order mark, and the zero bytes of UTF-16 and UTF-32.
_JSON_START = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*'?[\[{]")
_JSON_SPACE = " \t\n\r"
_FROM_FILE = "Put the JSON in a file, and send it with curl --data-binary @FILE"
_WINDOW = 1 << 20


class ExtraData(json.JSONDecodeError):
    """More text follows a whole JSON value."""

    def __init__(self, text: str, position: int) -> None:
        super().__init__("Extra data", text, position)


def decode_text(raw: bytes, charset: str | None = None) -> str:
    """Decode by the byte order mark, else the declared charset, else as UTF-8 or UTF-16."""
    encoding: str = json.detect_encoding(raw)
    try:
        if encoding not in _ENCODINGS_WITH_MARK:
            declared = codecs.lookup(charset).name if charset else "utf-8"
            if declared in _NOT_CHARSETS:
                raise LookupError(declared)
            # json assumes UTF-16 or UTF-32 from one zero byte, but plain UTF-8 text may hold one
            # too.
            is_utf16 = encoding != "utf-8" and _TWO_LATIN_CHARACTERS.match(raw)
            if not is_utf16 or declared not in ("utf-8", "utf-16"):
                encoding = charset or "utf-8"
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InvalidInput(f"expected text, but {_why_not_text(raw, encoding, error)}") from None
    except (LookupError, ValueError):
        raise InvalidInput(f"unknown charset {quote(charset)}. Send UTF-8") from None


def _why_not_text(raw: bytes, encoding: str, error: UnicodeDecodeError) -> str:
    if raw.startswith(GZIP_MARK):
        return "this is gzip. Unpack it, or send it as the body with Content-Encoding: gzip"
    problem = f"byte {error.start} is not valid {encoding}. Send UTF-8"
    if encoding.startswith("utf-16"):
        return f"{problem}, or use curl --data-binary: -d cuts bytes out of UTF-16"
    kind = "application/json" if starts_like_json(raw) else "text/plain"
    return f"{problem}, or name the charset, as in Content-Type: {kind}; charset=windows-1252"


def starts_like_json(content: bytes) -> bool:
    """Tell whether a list or object starts here, even in the single quotes that cmd.exe keeps."""
    return _JSON_START.match(content, 0, _WINDOW) is not None


def parse_json(text: str, decode: Callable[[str], Any] | None = None) -> Any:
    """Parse JSON within the limits. A custom `decode` must limit the nesting itself."""
    brackets = text.count("[") + text.count("{")
    if brackets > MAX_OBJECTS:
        _check_object_count(text)
    try:
        value = (decode or _decode_document)(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        raise InvalidInput(
            f"not valid JSON: {problem} (line {error.lineno}, column {error.colno}){_advice(error)}"
        ) from None
    except InvalidInput:
        raise
    except ValueError:
        raise InvalidInput("not valid JSON: a number has too many digits") from None
    except RecursionError:
        raise too_deep() from None
    if brackets > MAX_NESTING and not decode:
        check_nesting(value)
    return value


def _decode_document(text: str) -> Any:
    value, end = DECODER.raw_decode(text, len(text) - len(text.lstrip(_JSON_SPACE)))
    if rest := text[end:].lstrip(_JSON_SPACE):
        raise ExtraData(text, len(text) - len(rest))
    return value


def _advice(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos : error.pos + 20]
    if isinstance(error, ExtraData):
        return ". Send one value: put several in a list"
    if rest.startswith(("'{", "'[")):
        return f". It is inside single quotes, which cmd.exe passes on. {_FROM_FILE}"
    if rest.startswith(("'", "\u2018", "\u201c", "\u201d")):
        return ". Put text in straight double quotes"
    if rest.startswith(("//", "/*", "#", "```")):
        return ". Remove the comment or the Markdown fence"
    if rest.startswith(("]", "}")) and error.doc[: error.pos][-200:].rstrip().endswith(","):
        return ". Remove the comma before that"
    if error.pos == 0 and rest.startswith("--"):
        return ". It looks like a multipart form: let your client set Content-Type"
    if error.pos and rest[:1].isalpha() and error.doc.find('"', 0, _WINDOW) < 0:
        return f". It has no double quotes, so a shell may have removed them. {_FROM_FILE}"
    return f", at {quote(rest)}" if rest else ". It ends too soon"


def _check_object_count(text: str) -> None:
    count = 0
    for piece in _outside_strings(text):
        count += piece.count("[") + piece.count("{")
        if count > MAX_OBJECTS:
            raise TooLarge(
                f"the JSON has more than {MAX_OBJECTS:,} lists and objects. "
                "Split the request, or send numbers as a v2 tensor"
            )


def _outside_strings(text: str) -> Iterator[str]:
    open_escape, in_string = "", 0
    for start in range(0, len(text), _WINDOW):
        window = (open_escape + text[start : start + _WINDOW]).replace("\\\\", "")
        open_escape = "\\" if window.endswith("\\") else ""
        between_quotes = window.replace('\\"', "").split('"')
        yield "".join(between_quotes[in_string::2])
        in_string = (in_string + len(between_quotes) - 1) % 2


def too_deep() -> TooLarge:
    return TooLarge(f"the JSON is nested more than {MAX_NESTING} levels deep. Flatten it")


def check_nesting(value: Any, levels: int = MAX_NESTING) -> None:
    level = [value] if isinstance(value, (list, dict)) else []
    for _ in range(levels):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is list or type(child) is dict
        ]
        if not level:
            return
    raise too_deep()
