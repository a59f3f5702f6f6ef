"""Reading a form into the same fields that TorchServe's front end would pass to a handler."""

from __future__ import annotations

from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from surehand.classic.forms import field_of_part
from surehand.core.errors import InvalidInput, quote
from surehand.core.protocol import bodies
from surehand.core.protocol.bodies import check_field_count, unquote_field
from surehand.core.protocol.messages import Part


def read_form(body: Part) -> dict[str, Part] | None:
    """Return the fields, or None if the body is not a form."""
    if (fields := form_fields(body)) is None:
        return None
    form: dict[str, Part] = {}
    for name, part in fields:
        if name in form:
            raise InvalidInput(
                f'the form has {quote(name)} twice. Send several items as "instances"'
            )
        form[name] = part
    if not form:
        raise InvalidInput("the form has no fields")
    return form


def form_fields(body: Part) -> list[tuple[str, Part]] | None:
    """Return the fields in order, with any that are repeated, or None if the body is not a form."""
    media_type = bodies.media_type(body.content_type)
    if media_type == "multipart/form-data":
        fields = _multipart_fields(body)
    elif media_type == bodies.URL_ENCODED and bodies.starts_like_form(body.content):
        check_field_count(body.content.count(b"&") + 1)
        pairs = (pair.partition(b"=") for pair in body.content.split(b"&") if pair)
        fields = [(unquote_field(name), Part(unquote_field(value))) for name, _, value in pairs]
    else:
        return None
    return [(name.decode(errors="replace"), part) for name, part in fields]


def _multipart_fields(body: Part) -> list[tuple[bytes, Part]]:
    boundary = parse_options_header(body.content_type)[1].get(b"boundary")
    if not boundary:
        raise InvalidInput(
            "the form's Content-Type has no boundary. Let your client set that header"
        )
    collector = _PartCollector()
    try:
        MultipartParser(boundary, collector.callbacks()).write(body.content)
    except FormParserError as error:
        raise InvalidInput(f"the multipart form is malformed: {error}") from None
    if not collector.has_ended:
        raise InvalidInput("the multipart form ends before its closing boundary")
    return collector.fields


class _PartCollector:
    """Gathers the parts that the library's streaming parser reports.

    Its ready-made `FormParser` would give other answers than TorchServe does: it decodes a part by
    its Content-Transfer-Encoding, and does not count a part with only `filename*=` as a file.
    """

    def __init__(self) -> None:
        self.fields: list[tuple[bytes, Part]] = []
        self.has_ended = False
        self._headers: dict[bytes, bytes] = {}
        self._name, self._value, self._content = bytearray(), bytearray(), bytearray()

    def callbacks(self) -> Any:
        return {
            "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
            "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
            "on_part_data": lambda data, start, end: self._content.extend(data[start:end]),
            "on_header_end": self._end_header,
            "on_part_end": self._end_part,
            "on_end": lambda: setattr(self, "has_ended", True),
        }

    def _end_header(self) -> None:
        self._headers[bytes(self._name).lower()] = bytes(self._value)
        self._name, self._value = bytearray(), bytearray()

    def _end_part(self) -> None:
        check_field_count(len(self.fields) + 1)
        self.fields.append(field_of_part(self._headers, bytes(self._content)))
        self._headers, self._content = {}, bytearray()
