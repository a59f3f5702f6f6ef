"""Base64, as people really write it."""

from __future__ import annotations

import base64
import re
from contextlib import suppress

from surehand.core.errors import InvalidInput, quote

_DATA_URL_PREFIX = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_STRAY = re.compile(r"[^A-Za-z0-9+/_=\s-]", re.ASCII)
_INNER_SPACE = re.compile(rb"\S +\S")


def decode_base64(text: str) -> bytes:
    """Either alphabet, padded or not, wrapped or not, and with or without a `data:` prefix."""
    prefix = _DATA_URL_PREFIX.match(text)
    text = text[prefix.end() :] if prefix else text
    written = text.encode("ascii", "replace")
    padded = written.translate(None, b" \t\r\n")
    digits = padded.rstrip(b"=")
    if not (b" " in written and (len(padded) % 4 or not _spaces_are_layout(written.strip()))):
        with suppress(ValueError):
            return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    raise InvalidInput(f"expected base64, but this text {_fault(text)}")


def _fault(text: str) -> str:
    stray = _STRAY.search(text)
    if " " in text and not stray:
        return "has spaces. Remove them or, if a form made them out of +, use --data-urlencode"
    problem = f"has {quote(stray[0])}" if stray else "has a wrong length or a stray ="
    return f"{problem}. Send the file's content: paths and URLs are never opened"


def _spaces_are_layout(written: bytes) -> bool:
    """Indents, or line breaks that a shell made into spaces. Any other may have been a `+`."""
    if not _INNER_SPACE.search(written):
        return True
    width = written.index(b" ")
    breaks = written[width :: width + 1]
    return width % 4 == 0 and breaks == b" " * written.count(b" ")
