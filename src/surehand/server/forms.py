"""Reading a form into the same fields that TorchServe's front end would pass to a handler."""

from __future__ import annotations

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header

from surehand.core.errors import InvalidInput, quote, shorten
from surehand.core.protocol import bodies
from surehand.core.protocol.bodies import check_field_count, unquote_field
from surehand.core.protocol.messages import Part

_MULTIPART = "multipart/form-data"
_IN_MEMORY = {"MAX_MEMORY_FILE_SIZE": None}  # max_body_bytes has already bounded the body.


def read_form(body: Part) -> dict[str, Part] | None:
    """Return the fields, or None if the body is not a form."""
    media_type = bodies.media_type(body.content_type)
    if media_type == _MULTIPART:
        fields = _multipart_fields(body)
    elif media_type == bodies.URL_ENCODED and bodies.starts_like_form(body.content):
        check_field_count(body.content.count(b"&") + 1)
        pairs = (pair.partition(b"=") for pair in body.content.split(b"&") if pair)
        fields = [(unquote_field(name), Part(unquote_field(value))) for name, _, value in pairs]
    else:
        return None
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


def _multipart_fields(body: Part) -> list[tuple[bytes, Part]]:
    boundary = parse_options_header(body.content_type)[1].get(b"boundary")
    if not boundary:
        raise InvalidInput(
            "the form's Content-Type has no boundary. Let your client set that header"
        )
    fields: list[tuple[bytes, Part]] = []
    has_ended = False

    def add(part: Field | File) -> None:
        check_field_count(len(fields) + 1)
        if isinstance(part, File):
            part.file_object.seek(0)
            value = Part(part.file_object.read(), part.content_type or "application/octet-stream")
        else:
            value = Part(part.value or b"")  # TorchServe passes on the content type of files only.
        fields.append((part.field_name or b"", value))

    def end() -> None:
        nonlocal has_ended
        has_ended = True

    try:
        FormParser(_MULTIPART, add, add, end, boundary, config=_IN_MEMORY).write(body.content)
    except FormParserError as error:
        raise InvalidInput(f"the multipart form is malformed: {shorten(str(error), 200)}") from None
    if not has_ended:
        raise InvalidInput("the multipart form ends before its closing boundary")
    return fields
