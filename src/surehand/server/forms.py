"""Forms to fields, as TorchServe's front end does it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from surehand.core.errors import InvalidInput, TooLarge, quote
from surehand.core.protocol import bodies
from surehand.core.protocol.messages import Part

MAX_FIELDS = 1000
_WINDOW = 1 << 16


def read_form(body: Part) -> dict[str, Part] | None:
    """The fields, or None if the body is not a form."""
    kind = bodies.media_type(body.content_type)
    if kind == "multipart/form-data":
        return _collect(_multipart_fields(body))
    if kind == bodies.URL_ENCODED and bodies.starts_like_form(body.content):
        return _collect(_url_encoded_fields(body.content))
    return None


def _collect(fields: Iterable[tuple[bytes, Part]]) -> dict[str, Part]:
    form: dict[str, Part] = {}
    for raw_name, part in fields:
        name = raw_name.decode(errors="replace")
        if name in form:
            raise InvalidInput(
                f'the form has {quote(name)} twice. Send several items as "instances"'
            )
        form[name] = part
    if not form:
        raise InvalidInput("the form has no fields")
    return form


def check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise TooLarge(f"the form has more than {MAX_FIELDS:,} fields. Send JSON instead")


def _url_encoded_fields(content: bytes) -> Iterator[tuple[bytes, Part]]:
    check_field_count(content.count(b"&") + 1)
    for pair in filter(None, content.split(b"&")):
        name, _, value = pair.partition(b"=")
        yield unquote(name), Part(unquote(value))


def unquote(content: bytes) -> bytes:
    """In pieces, because `unquote_to_bytes` makes an object of each escape."""
    content = content.replace(b"+", b" ")
    pieces, start = [], 0
    while start < len(content):
        end = start + _WINDOW
        escape = content.rfind(b"%", end - 2, end)
        end = end if escape < 0 else escape
        pieces.append(unquote_to_bytes(content[start:end]))
        start = end
    return b"".join(pieces)


def boundary_of(body: Part) -> bytes | None:
    return _options(body.content_type.encode("latin-1", "replace")).get(b"boundary")


def field_of(headers: Mapping[bytes, bytes], content: bytes) -> tuple[bytes, Part]:
    """One part of a multipart form. Only a file has a type."""
    said = headers.get(b"content-disposition", b"")
    disposition = _options(said)
    is_file = b"filename" in disposition or b"filename*=" in said.lower()
    if b"name" not in disposition:
        raise InvalidInput("a part of the multipart form has no name")
    file_type = headers.get(b"content-type", b"application/octet-stream").decode("latin-1")
    return disposition[b"name"], Part(content, file_type if is_file else "")


def _multipart_fields(body: Part) -> list[tuple[bytes, Part]]:
    boundary = boundary_of(body)
    if not boundary:
        raise InvalidInput(
            "the form's Content-Type has no boundary. Let your client set that header"
        )
    parts = _Parts()
    try:
        MultipartParser(boundary, parts.callbacks()).write(body.content)
    except FormParserError as error:
        raise InvalidInput(f"the multipart form is malformed: {error}") from None
    if not parts.ended:
        raise InvalidInput("the multipart form ends before its closing boundary")
    return parts.fields


def _options(header: bytes) -> dict[bytes, bytes]:
    try:
        return {name.lower(): value for name, value in parse_options_header(header)[1].items()}
    except (ValueError, TypeError):
        raise InvalidInput("the multipart form has a header that cannot be read") from None


class _Parts:
    """Gathers what the streaming parser reports."""

    def __init__(self) -> None:
        self.fields: list[tuple[bytes, Part]] = []
        self.ended = False
        self._headers: dict[bytes, bytes] = {}
        self._name, self._value, self._content = bytearray(), bytearray(), bytearray()

    def callbacks(self) -> Any:
        return {
            "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
            "on_part_data": lambda data, start, end: self._content.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_part_end": self._end_part,
            "on_end": lambda: setattr(self, "ended", True),
        }

    def _end_header(self) -> None:
        self._headers[bytes(self._name).lower()] = bytes(self._value)
        self._name, self._value = bytearray(), bytearray()

    def _end_part(self) -> None:
        check_field_count(len(self.fields) + 1)
        self.fields.append(field_of(self._headers, bytes(self._content)))
        self._headers, self._content = {}, bytearray()
