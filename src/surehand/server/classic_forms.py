"""A body's fields just as TorchServe makes them, oddities and all, since handlers rely on them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from surehand.classic.replies import Answered, failure
from surehand.protocol.bodies import URL_ENCODED
from surehand.protocol.messages import Part
from surehand.server.forms import check_field_count, multipart_fields, unquote

_FIELD = re.compile(rb"([^=&]*)(?:&|=([^&\r\n]*)(&|\r?\n|\r|\Z))")
_BAD_ESCAPE = re.compile(rb"%(?![0-9A-Fa-f]{2})")


def fields_of(body: Part) -> list[tuple[str, Part]]:
    if body.content_type.startswith("multipart/form-data") and "boundary" in body.content_type:
        parts = multipart_fields(body)
        return [(name.decode(errors="replace"), _bare(part)) for name, part in parts]
    if _bare(body).content_type.lower() == URL_ENCODED:
        check_field_count(body.content.count(b"&") + 1)
        return list(_url_encoded(body.content))
    return [("body", _bare(body))]


def _bare(part: Part) -> Part:
    return Part(part.content, part.content_type.partition(";")[0])


def _url_encoded(content: bytes) -> Iterator[tuple[str, Part]]:
    """A last field with no `=` is lost, and so is all that follows a value's line."""
    position = 0
    while field := _FIELD.match(content, position):
        name, value, end = field[1], field[2] or b"", field[3]
        position = field.end()
        if end == b"\r" and position < len(content):
            raise _malformed("Bad end of line")
        if _BAD_ESCAPE.search(name):
            raise _malformed(f"Bad string: '{name.decode(errors='replace')}'")
        if bad := _BAD_ESCAPE.search(value):
            text = value.decode(errors="replace")
            raise _malformed(f"Invalid hex byte at index '{bad.start()}' in string: '{text}'")
        yield _unescaped(name).decode(errors="replace").strip(), Part(_unescaped(value))
        if end not in (None, b"&"):
            return


def _unescaped(content: bytes) -> bytes:
    return unquote(content.replace(b"+", b" "))


def _malformed(message: str) -> Answered:
    return Answered(failure(500, message, "ErrorDataDecoderException"), "invalid_input")
