"""What surehand's form parser and the one for classic handlers share."""

from __future__ import annotations

from urllib.parse import unquote_to_bytes

from surehand.core.errors import TooLarge

MAX_FIELDS = 1000
_WINDOW_BYTES = 1 << 16


def check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise TooLarge(f"the form has more than {MAX_FIELDS:,} fields. Send JSON instead")


def unquote_field(content: bytes) -> bytes:
    """Undo URL encoding a window at a time, since urllib makes an object for each escape."""
    content = content.replace(b"+", b" ")
    pieces, start = [], 0
    while start < len(content):
        end = start + _WINDOW_BYTES
        escape = content.rfind(b"%", end - 2, end)
        end = end if escape < 0 else escape
        pieces.append(unquote_to_bytes(content[start:end]))
        start = end
    return b"".join(pieces)
