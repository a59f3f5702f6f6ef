"""Reads a body or a form field according to its Content-Type and Content-Encoding."""

from __future__ import annotations

import re
import zlib
from contextlib import suppress
from email.message import Message
from functools import lru_cache
from typing import Any, Callable
from urllib.parse import unquote_to_bytes

from surehand.core.errors import InvalidInput, TooLarge, quote
from surehand.core.protocol.messages import Part, check_body_size
from surehand.core.schema.raw import LooseText, TextFile
from surehand.core.schema.text import GZIP_MARK, decode_text, parse_json, starts_like_json
from surehand.core.settings import Settings

Parse = Callable[[str], Any]

URL_ENCODED = "application/x-www-form-urlencoded"
# email's parser takes quadratic time, so it gets no more of a header than this.
_MAX_PARAMETERS_LENGTH = 1024
_CHARSET_NAME = re.compile(r"'?([^\s']+)")
_FIRST_FIELD = re.compile(rb"([^\s=]{1,300})=")

MAX_FIELDS = 1000
MAX_MEMBERS = 100_000
# zlib copies all the input that follows a member, so it gets this much at a time.
_WINDOW = 1 << 14
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def media_type(content_type: str) -> str:
    """Return the type without its parameters. `email` would call a missing one text/plain."""
    return content_type.partition(";")[0].strip().lower()


def _charset(content_type: str) -> str | None:
    parameters = content_type.partition(";")[2]
    at = parameters.lower().find("charset")
    if at < 0:
        return None
    start = parameters.rfind(";", 0, at) + 1
    return _parse_charset(parameters[start : start + _MAX_PARAMETERS_LENGTH])


@lru_cache(maxsize=256)
def _parse_charset(parameters: str) -> str | None:
    # Clients send single quotes and unclosed ones, and email raises on some names with a `*`.
    message = Message()
    message["content-type"] = "text/plain;" + parameters.replace('"', "'").replace("*", "+")
    for name, value in message.get_params([]):
        if name == "charset" and (match := _CHARSET_NAME.match(value)):
            return match[1]
    return None


def is_field_name(name: str) -> bool:
    """Tell a field's name from the start of JSON or a file, which `curl -d` also calls a form."""
    is_json = name.lstrip().startswith(("{", "[", '"', "'{", "'["))
    return name.isprintable() and "\ufffd" not in name and not is_json


def starts_like_form(content: bytes) -> bool:
    first = _FIRST_FIELD.match(content)
    return bool(first and is_field_name(unquote_to_bytes(first[1]).decode(errors="replace")))


def check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise TooLarge(f"the form has more than {MAX_FIELDS:,} fields. Send JSON instead")


def unquote_field(content: bytes) -> bytes:
    """Undo URL encoding a window at a time, since urllib makes an object for each escape."""
    content = content.replace(b"+", b" ")
    pieces, start = [], 0
    while start < len(content):
        end = start + _WINDOW
        escape = content.rfind(b"%", end - 2, end)
        end = end if escape < 0 else escape
        pieces.append(unquote_to_bytes(content[start:end]))
        start = end
    return b"".join(pieces)


def read_json(part: Part, parse: Parse = parse_json) -> Any:
    if not part.content or part.content.isspace():
        raise InvalidInput("the body is empty. Send JSON")
    return parse(decode_text(part.content, _charset(part.content_type)))


def read_body(part: Part, parse: Parse = parse_json) -> Any:
    """Return parsed JSON, or else a raw item that the handler's annotation will convert."""
    kind = media_type(part.content_type)
    if kind == "application/json" or kind.endswith("+json"):
        return read_json(part, parse)
    if kind.startswith("text/"):
        return TextFile(part.content, _charset(part.content_type))
    if not part.content:
        raise InvalidInput("the body is empty. Send JSON, text or a file")
    if kind not in ("", URL_ENCODED):  # `curl -d` labels any body as a form.
        return part.content
    try:
        text = decode_text(part.content, _charset(part.content_type))
    except InvalidInput:
        return part.content
    if starts_like_json(part.content):
        try:
            return parse(text)
        except InvalidInput as error:
            advice = "If it is not meant as JSON, send its Content-Type, such as text/plain"
            raise InvalidInput(f"{error}. {advice}") from None
    if text.lstrip().startswith('"'):
        with suppress(InvalidInput):
            return parse(text)
    return part.content


def read_field(part: Part, parse: Parse, form_type: str) -> Any:
    if part.content_type:
        return read_body(part, parse) if part.content else b""
    # A multipart field may be binary, whatever charset the form names.
    charset = _charset(form_type) if form_type.lower().startswith(URL_ENCODED) else None
    # This is a binary file, or UTF-16 with no byte order mark.
    if not charset and b"\0" in part.content[:2]:
        return part.content
    try:
        return LooseText(
            decode_text(part.content, charset) if charset else part.content.decode("utf-8-sig")
        )
    except ValueError:
        return part.content


def inflate(content: bytes, content_encoding: str, settings: Settings) -> bytes:
    """Undo Content-Encoding, without ever holding more than `max_body_bytes`."""
    encoding = content_encoding.strip().lower()
    if encoding in ("", "identity"):
        return content
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise InvalidInput(f"cannot read Content-Encoding {quote(encoding)}. Use gzip, or none")
    has_header = content.startswith(GZIP_MARK) or _starts_like_zlib(content)
    if not has_header and encoding != "deflate":
        raise InvalidInput("the body is not gzip. Compress it, or leave Content-Encoding out")
    try:
        # .NET's "deflate" has no header.
        return _inflate(content, _GZIP_OR_ZLIB if has_header else -zlib.MAX_WBITS, settings)
    except (zlib.error, EOFError):
        raise InvalidInput(
            f"the body's {encoding} stream is damaged or cut short. "
            "With curl, use --data-binary: -d cuts bytes out"
        ) from None


def _starts_like_zlib(content: bytes) -> bool:
    return len(content) > 1 and content[0] & 15 == 8 and (content[0] << 8 | content[1]) % 31 == 0


def _inflate(content: bytes, wbits: int, settings: Settings) -> bytes:
    """Decompress every member of a stream, up to `max_body_bytes`.

    Files joined with `cat`, and bgzip's output, have several members. The gzip module would not do:
    it cannot read deflate, and it takes unlimited time over empty members and padding.
    """
    pieces, size, at = [], 0, 0
    for _ in range(MAX_MEMBERS):
        inflater = zlib.decompressobj(wbits)
        while not inflater.eof:
            window = content[at : at + _WINDOW]
            if not window:
                raise EOFError
            pieces.append(inflater.decompress(window, settings.max_body_bytes + 1 - size))
            size += len(pieces[-1])
            check_body_size(size, settings)
            at += len(window) - len(inflater.unused_data)
        if at == len(content):
            return b"".join(pieces)
    raise TooLarge(f"the body has more than {MAX_MEMBERS:,} gzip members. Compress it as one")
