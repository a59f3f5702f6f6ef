"""Bytes to text, and text to JSON, as people really write them."""

from __future__ import annotations

import codecs
import json
from typing import Any

from surehand.errors import InvalidInput, TooLarge, quote

MAX_NESTING = 100

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Python has these codecs, but they are not character sets, and punycode takes quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "raw-unicode-escape", "undefined", "unicode-escape"}


def decode_text(raw: bytes, charset: str | None = None) -> str:
    """Decode by the byte order mark, else the declared charset, else as UTF-8."""
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if raw.startswith(mark)), None)
    encoding = marked or charset or "utf-8"
    try:
        if codecs.lookup(encoding).name in _NOT_CHARSETS:
            raise LookupError(encoding)
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"expected text, but byte {error.start} is not valid {encoding}. "
            "Send UTF-8, or name the charset in Content-Type"
        ) from None
    except (LookupError, ValueError):
        raise InvalidInput(f"unknown charset {quote(encoding)}. Send UTF-8") from None


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidInput(
            f"not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})"
        ) from None
    except ValueError:
        raise InvalidInput("not valid JSON: a number has too many digits") from None
    except RecursionError:
        raise too_deep() from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def too_deep() -> TooLarge:
    return TooLarge(f"the JSON is nested more than {MAX_NESTING} levels deep. Flatten it")


def check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, (list, dict)) else []
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is list or type(child) is dict
        ]
    if level:
        raise too_deep()
