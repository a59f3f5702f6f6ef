"""Splitting a body into fields exactly as TorchServe's Java front end does.

Classic handlers rely on its quirks, such as lines that end in LF alone, and a field that is lost
in silence. No Python form parser has those.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise

from python_multipart.multipart import parse_options_header

from surehand.classic.replies import TorchServeError, failure
from surehand.core.errors import InvalidInput
from surehand.core.protocol.bodies import URL_ENCODED, check_field_count, unquote_field
from surehand.core.protocol.messages import Part

_FIELD = re.compile(rb"([^=&]*)(?:&|=([^&\r\n]*)(&|\r?\n|\r|\Z))")
_BLANK_LINE = re.compile(rb"\n\r?\n")
_HEADER = re.compile(rb"^([\w-]+) *:(.*)", re.MULTILINE)
_MAX_HEAD_BYTES = 8192
_BAD_ESCAPE = re.compile(rb"%(?![0-9A-Fa-f]{2})")


def fields_of(body: Part) -> list[tuple[str, Part]]:
    is_multipart = body.content_type.startswith("multipart/form-data")
    if is_multipart and (boundary := parse_options_header(body.content_type)[1].get(b"boundary")):
        return list(_multipart(body.content, boundary))
    bare = _without_charset(body)
    if bare.content_type.lower() == URL_ENCODED:
        check_field_count(body.content.count(b"&") + 1)
        return list(_url_encoded(body.content))
    return [("body", bare)]


def _without_charset(part: Part) -> Part:
    media_type, has_options, _ = part.content_type.partition(";")
    return Part(part.content, media_type) if has_options else part


def _url_encoded(content: bytes) -> Iterator[tuple[str, Part]]:
    """A last field with no `=` is lost, and so is everything after a line break in a value."""
    position = 0
    while field := _FIELD.match(content, position):
        name, value, end = field[1], field[2] or b"", field[3]
        position = field.end()
        if end == b"\r" and position < len(content):
            raise _malformed("Bad end of line")
        if _BAD_ESCAPE.search(name):
            raise _malformed(f"Bad string: '{name.decode(errors='replace')}'")
        field_name = _name(unquote_field(name))
        if bad := _BAD_ESCAPE.search(value):
            text = value.decode(errors="replace")
            raise _malformed(f"Invalid hex byte at index '{bad.start()}' in string: '{text}'")
        yield field_name, Part(unquote_field(value))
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
        head = content[opening.end() : blank.start() if blank else end][:_MAX_HEAD_BYTES]
        headers = {name.lower(): value.strip() for name, value in _HEADER.findall(head)}
        name, part = field_of_part(headers, content[blank.end() : end] if blank else b"")
        yield _name(re.sub(rb"[:,=;]", b" ", name)), _without_charset(part)


def field_of_part(headers: dict[bytes, bytes], content: bytes) -> tuple[bytes, Part]:
    """Return a multipart part's name and value. Only a file keeps its content type."""
    disposition = headers.get(b"content-disposition", b"")
    options = parse_options_header(disposition)[1]
    if b"name" not in options:
        raise InvalidInput("a part of the multipart form has no name")
    is_file = b"filename" in options or b"filename*=" in disposition.lower()
    file_type = headers.get(b"content-type", b"application/octet-stream").decode("latin-1")
    return options[b"name"], Part(content, file_type if is_file else "")


def _name(raw: bytes) -> str:
    name = re.sub(r"[\r\t]", " ", raw.decode(errors="replace")).strip(" \n").replace("\n", "")
    if not name:
        raise _malformed("java.lang.IllegalArgumentException: empty name")
    return name


def _malformed(message: str) -> TorchServeError:
    return TorchServeError(failure(500, message, "ErrorDataDecoderException"), "invalid_input")
