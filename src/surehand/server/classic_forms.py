"""A body's fields just as TorchServe makes them, oddities and all, since handlers rely on them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from surehand.classic.replies import Answered, failure
from surehand.core.protocol.bodies import URL_ENCODED
from surehand.core.protocol.messages import Part
from surehand.server.forms import boundary_of, check_field_count, field_of, unquote

_FIELD = re.compile(rb"([^=&]*)(?:&|=([^&\r\n]*)(&|\r?\n|\r|\Z))")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_HEADER = re.compile(rb"^([\w-]+) *:(.*)", re.MULTILINE)
_LONGEST_HEAD = 8192
_BAD_ESCAPE = re.compile(rb"%(?![0-9A-Fa-f]{2})")


def fields_of(body: Part) -> list[tuple[str, Part]]:
    if body.content_type.startswith("multipart/form-data") and (boundary := boundary_of(body)):
        return list(_multipart(body.content, boundary))
    bare = _bare(body)
    if bare.content_type.lower() == URL_ENCODED:
        check_field_count(body.content.count(b"&") + 1)
        return list(_url_encoded(body.content))
    return [("body", bare)]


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
        title = _name(unquote(name))
        if bad := _BAD_ESCAPE.search(value):
            text = value.decode(errors="replace")
            raise _malformed(f"Invalid hex byte at index '{bad.start()}' in string: '{text}'")
        yield title, Part(unquote(value))
        if end not in (None, b"&"):
            return


def _multipart(content: bytes, boundary: bytes) -> Iterator[tuple[str, Part]]:
    """Lines may end in LF alone, and a part that is cut short is lost."""
    delimiter = re.compile(rb"\n--%b(--|\r?\n)" % re.escape(boundary))
    content = b"\n" + content
    for count, (opening, closing) in enumerate(pairwise(delimiter.finditer(content)), 1):
        if opening[1] == b"--":
            return
        check_field_count(count)
        end = closing.start() - content.endswith(b"\r", 0, closing.start())
        blank = _BLANK_LINE.search(content, opening.end() - 1, closing.start() + 1)
        head = content[opening.end() : blank.start() if blank else end][:_LONGEST_HEAD]
        headers = {name.lower(): value.strip() for name, value in _HEADER.findall(head)}
        name, part = field_of(headers, content[blank.end() : end] if blank else b"")
        yield _name(re.sub(rb"[:,=;]", b" ", name)), _bare(part)


def _name(raw: bytes) -> str:
    name = re.sub(r"[\r\t]", " ", raw.decode(errors="replace")).strip(" \n").replace("\n", "")
    if not name:
        raise _malformed("java.lang.IllegalArgumentException: empty name")
    return name


def _malformed(message: str) -> Answered:
    return Answered(failure(500, message, "ErrorDataDecoderException"), "invalid_input")
