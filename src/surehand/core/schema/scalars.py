"""Validators for single values. Each returns the converted value or raises `InvalidInput`."""

from __future__ import annotations

import base64
import math
import re
from contextlib import suppress
from itertools import islice
from typing import Any, Callable

from surehand.core.errors import InvalidInput, quote, shorten
from surehand.core.schema.raw import Form, LooseText, TensorRow, TextFile
from surehand.core.schema.text import GZIP_MARK, decode_text, parse_json, starts_like_json

_WORDS = {"true": True, "false": False, "null": None, "none": None}

_DATA_URL_PREFIX = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_STRAY = re.compile(r"[^A-Za-z0-9+/_=\s-]", re.ASCII)
_INNER_SPACE = re.compile(rb"\S +\S")


class Mismatch(InvalidInput):
    """A value does not fit its annotation. `path` leads to it from the item, as in `.tags[2]`."""

    def __init__(self, problem: str, path: str = "", wanted: str | None = None) -> None:
        super().__init__(problem)
        self.path = path
        self.wanted = wanted


def at(step: int | str, validate: Callable[[Any], Any], value: Any) -> Any:
    """Validate one element or field, and add its index or key to the path of any error."""
    try:
        return validate(value)
    except InvalidInput as error:
        here = f"[{step}]" if isinstance(step, int) else "." + shorten(step)
        raise Mismatch(str(error), here + getattr(error, "path", "")) from None


def expected(wanted: str, value: Any) -> Mismatch:
    return Mismatch(f"expected {wanted}, got {_describe(value)}", wanted=wanted)


def _describe(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, (int, float)):
        return f"the number {shorten(repr(value), 30)}"
    if isinstance(value, str):
        return f"the text {quote(value)}"
    if isinstance(value, TextFile):
        return "text, which is never parsed. Send JSON with Content-Type: application/json"
    if isinstance(value, Form):
        return (
            f'a form with {_first_keys(value)}. Send one file, one field named "data", or a body '
            'with its Content-Type. Several items go in JSON, as "instances"'
        )
    if isinstance(value, TensorRow):
        return f"a {value.datatype} row of shape {list(value.shape)}"
    if isinstance(value, bytes):
        return f"{len(value)} bytes of binary data"
    if isinstance(value, (list, tuple)):
        return f"a list of {len(value)}"
    if isinstance(value, dict):
        return f"an object with {_first_keys(value)}" if value else "an object"
    return f"a {type(value).__name__}"


def _first_keys(value: dict[str, Any]) -> str:
    return ", ".join(map(quote, islice(value, 3))) + (", ..." if len(value) > 3 else "")


def parsed(value: Any) -> Any:
    """Parse untyped text or bytes as JSON if possible. Return any other value unchanged."""
    if not isinstance(value, (LooseText, bytes)):
        return value
    try:
        return _parse_loosely(value)
    except ValueError:
        return value


def parsed_container(value: Any) -> Any:
    """Act like `parsed`, but report the syntax error if the value starts like a list or object."""
    if not isinstance(value, (LooseText, bytes)):
        return value
    try:
        return _parse_loosely(value)
    except ValueError:
        start = value if isinstance(value, bytes) else value[:100].encode(errors="replace")
        if starts_like_json(start) or start.startswith(GZIP_MARK):
            raise
        return value


def _parse_loosely(value: str | bytes) -> Any:
    text = (decode_text(value) if isinstance(value, bytes) else value).strip()
    if text[:6].lower() in _WORDS:
        return _WORDS[text.lower()]
    return float(text) if re.fullmatch(r"[+-]?\.[0-9]+|\+[0-9.]+", text) else parse_json(text)


def single(value: Any) -> Any:
    """Unwrap a row of one element: v2 clients send n values with shape [n, 1] as often as [n]."""
    if isinstance(value, TensorRow) and math.prod(value.shape) == 1:
        return value.flat()[0]
    if type(value).__module__ == "numpy" and value.shape == ():
        return value.item()
    return value


def validate_text(value: Any) -> str:
    if type(value) is str:
        return value
    value = single(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, TextFile):
        return decode_text(value.content, value.charset)
    if isinstance(value, bytes):
        return decode_text(value)
    raise expected("text", value)


def validate_bytes(value: Any) -> bytes:
    value = single(value)
    if isinstance(value, (bytes, bytearray)):
        return bytes(value)
    if isinstance(value, TextFile):
        return value.content
    # A `Response` in another model's answer also has its content type.
    is_wrapped = isinstance(value, dict) and value.keys() - {"content_type"} == {"b64"}
    text = value["b64"] if is_wrapped else value
    if not isinstance(text, str):
        raise expected('an upload, base64 text or {"b64": ...}', value)
    return decode_base64(text)


def validate_bool(value: Any) -> bool:
    value = parsed(single(value))
    if isinstance(value, bool):
        return value
    raise expected("true or false", value)


def validate_int(value: Any) -> int:
    value = parsed(single(value))
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise expected("a whole number", value)


def validate_float(value: Any) -> float:
    value = parsed(single(value))
    if type(value) not in (int, float):
        raise expected("a number", value)
    try:
        return float(value)
    except OverflowError:
        raise expected("a number that fits a float", value) from None


def validate_null(value: Any) -> None:
    if parsed(single(value)) is not None:
        raise expected("null", value)


def decode_base64(text: str) -> bytes:
    """Decode standard or URL-safe base64, with optional padding, breaks and `data:` prefix."""
    prefix = _DATA_URL_PREFIX.match(text)
    text = text[prefix.end() :] if prefix else text
    written = text.encode("ascii", "replace")
    padded = written.translate(None, b" \t\r\n")
    digits = padded.rstrip(b"=")
    if not (b" " in written and (len(padded) % 4 or not _spaces_are_layout(written.strip()))):
        with suppress(ValueError):
            return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    raise InvalidInput(f"expected base64, but this text {_base64_problem(text)}")


def _base64_problem(text: str) -> str:
    stray = _STRAY.search(text)
    if " " in text and not stray:
        return "has spaces. Remove them or, if a form made them out of +, use --data-urlencode"
    problem = f"has {quote(stray[0])}" if stray else "has a wrong length or a stray ="
    return f"{problem}. Send the file's content: paths and URLs are never opened"


def _spaces_are_layout(written: bytes) -> bool:
    """Tell whether the spaces are only indents, or line breaks that a shell made into spaces.

    Any other space may be a `+` that form decoding replaced.
    """
    if not _INNER_SPACE.search(written):
        return True
    width = written.index(b" ")
    breaks = written[width :: width + 1]
    return width % 4 == 0 and breaks == b" " * written.count(b" ")
