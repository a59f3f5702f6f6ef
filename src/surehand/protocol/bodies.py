"""Reading a body or a form field by what its sender said of it."""

from __future__ import annotations

import re
import zlib
from contextlib import suppress
from typing import Any, Callable
from urllib.parse import unquote_to_bytes

from surehand.errors import InvalidInput, quote
from surehand.protocol.limits import check_body_size
from surehand.protocol.messages import Part
from surehand.schema.raw import LooseText, TextFile
from surehand.schema.text import decode_text, parse_json
from surehand.settings import Settings

Parse = Callable[[str], Any]

URL_ENCODED = "application/x-www-form-urlencoded"
_CHARSET = re.compile(r""";\s*charset\s*=\s*["']?([^\s;"']+)""", re.IGNORECASE)
# The class of bytes to skip covers each byte order mark, and the zeros of UTF-16 and UTF-32.
_JSON_START = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*[\[{]")
_FIRST_FIELD = re.compile(rb"([^\s=]{1,300})=")


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def _charset(content_type: str) -> str | None:
    match = _CHARSET.search(content_type)
    return match[1] if match else None


def starts_like_json(content: bytes) -> bool:
    return _JSON_START.match(content) is not None


def is_field_name(name: str) -> bool:
    """False for the start of JSON or of a file, which `curl -d` labels as a form all the same."""
    return name.isprintable() and "\ufffd" not in name and name.lstrip()[:1] not in ("{", "[")


def starts_like_form(content: bytes) -> bool:
    first = _FIRST_FIELD.match(content)
    return bool(first and is_field_name(unquote_to_bytes(first[1]).decode(errors="replace")))


def inflate(content: bytes, content_encoding: str, settings: Settings) -> bytes:
    encoding = content_encoding.strip().lower()
    if encoding in ("", "identity"):
        return content
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise InvalidInput(f"cannot read Content-Encoding {quote(encoding)}. Use gzip, or none")
    inflater = zlib.decompressobj(wbits=zlib.MAX_WBITS | 32)  # With a gzip or a zlib header
    with suppress(zlib.error):
        inflated = inflater.decompress(content, settings.max_body_bytes + 1)
        check_body_size(len(inflated), settings)
        if inflater.eof and not inflater.unused_data:
            return inflated
    raise InvalidInput(f"the body is not one whole {encoding} stream, as Content-Encoding says")


def read_json(part: Part, parse: Parse = parse_json) -> Any:
    if not part.content or part.content.isspace():
        raise InvalidInput("the body is empty. Send JSON")
    return parse(decode_text(part.content, _charset(part.content_type)))


def read_body(part: Part, parse: Parse = parse_json) -> Any:
    """Parsed JSON, or the raw item that the handler's annotation will settle."""
    kind = media_type(part.content_type)
    if kind == "application/json" or kind.endswith("+json"):
        return read_json(part, parse)
    if kind.startswith("text/"):
        return TextFile(part.content, _charset(part.content_type))
    if not part.content:
        raise InvalidInput("the body is empty. Send JSON, text or a file")
    if kind not in ("", URL_ENCODED):  # The second is what `curl -d` calls anything.
        return part.content
    try:
        text = decode_text(part.content, _charset(part.content_type))
    except InvalidInput:
        return part.content
    if starts_like_json(part.content):
        try:
            return parse(text)
        except InvalidInput as error:
            cure = "If it is not meant as JSON, send its Content-Type, such as text/plain"
            raise InvalidInput(f"{error}. {cure}") from None
    if text.lstrip().startswith('"'):
        with suppress(InvalidInput):
            return parse_json(text)
    return part.content


def read_field(part: Part) -> Any:
    if part.content_type:
        return read_body(part) if part.content else b""
    try:
        return LooseText(part.content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return part.content
