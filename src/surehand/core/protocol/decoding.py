"""Decodes an HTTP request on each inference route into items and parameters."""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from surehand.core.errors import InvalidInput, nearest, quote
from surehand.core.protocol import bodies, huggingface, on_error, v2_rest
from surehand.core.protocol.events import PIECE_EVENTS, prefers_events
from surehand.core.protocol.long_json import Place, dump_answers, parse_request
from surehand.core.protocol.messages import (
    MAX_COUNTS,
    DecodedRequest,
    HttpResponse,
    Part,
    check_body_size,
    check_count,
    check_item_count,
    merge_parameters,
    sole_response,
)
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.item_types import ITEM_FIELDS
from surehand.core.schema.raw import Form, LooseText
from surehand.core.schema.scalars import parsed
from surehand.core.schema.signature import Interface
from surehand.core.schema.text import decode_text, starts_like_json

_ENVELOPE = 'expected {"instances": [...]}'
_TENSOR_KEYS = frozenset({"name", "shape", "datatype", "data"})


class WireFormat(enum.Enum):
    PREDICTIONS = enum.auto()
    V1 = enum.auto()
    """The v1 route, which also takes a v2 request in JSON."""
    V2 = enum.auto()
    V1_OR_V2 = enum.auto()
    """Either route, for TorchServe, whose workers cannot tell which one was called."""


@dataclass
class HttpRequest:
    wire_format: WireFormat
    payload: Part | Mapping[str, Part]
    """A body, or a form's fields."""
    headers: Mapping[str, str] = field(default_factory=dict)
    """The headers, with their names in lower case."""


def decode(request: HttpRequest, model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    payload = request.payload
    if isinstance(payload, Part):
        check_body_size(len(payload.content), model.settings)
        if encoding := request.headers.get("content-encoding"):
            content = bodies.inflate(payload.content, encoding, model.settings)
            payload = Part(content, payload.content_type)
    else:
        check_body_size(sum(len(part.content) for part in payload.values()), model.settings)
    if request.wire_format is WireFormat.PREDICTIONS:
        if isinstance(payload, Part):
            decoded = _from_body(payload, model)
        else:
            decoded = _from_form(payload, request.headers.get("content-type", ""), model)
    else:
        decoded = _from_protocol(request, payload, model)
    check_item_count(len(decoded.items), model.settings)
    may_stream = model.interface.streams and request.wire_format is not WireFormat.V2
    if may_stream and prefers_events(request.headers.get("accept", "")):
        return replace(decoded, events=PIECE_EVENTS)
    return decoded


def _from_protocol(
    request: HttpRequest, payload: Part | Mapping[str, Part], model: ModelMetadata
) -> DecodedRequest[HttpResponse]:
    body = payload if isinstance(payload, Part) else sole_value(payload)
    if body is None:
        raise InvalidInput("expected JSON, got a form. Send Content-Type: application/json")
    if request.wire_format is not WireFormat.V1 and v2_rest.HEAD_LENGTH in request.headers:
        return v2_rest.decode_binary(body.content, request.headers[v2_rest.HEAD_LENGTH], model)
    document = bodies.read_json(body, _parser(model, request.wire_format))
    if request.wire_format is WireFormat.V2:
        return v2_rest.decode(document, model)
    return from_v1_or_v2(document, model)


def from_v1_or_v2(document: Any, model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    """Go by the body's shape, because an InferenceGraph sends both kinds to the v1 route."""
    if _is_envelope(document):
        return from_envelope(document, model)
    inputs = document.get("inputs") if isinstance(document, dict) else None
    if inputs is None or inputs == []:
        raise InvalidInput(f'{_ENVELOPE}, or {{"inputs": [...]}} with at least one item or tensor')
    if isinstance(inputs, list):
        if _is_tensor(inputs[0]):
            return v2_rest.decode(document, model)
        parameters = huggingface.parameters_beside_inputs(document, model)
        return DecodedRequest(inputs, parameters, "inputs[{}]", _v1_response)
    if isinstance(inputs, dict) and inputs and all(type(each) is list for each in inputs.values()):
        # This is one item to Hugging Face's clients, and many to TensorFlow Serving's.
        raise InvalidInput('"inputs" holds columns. Send "instances", with a row for each item')
    return huggingface.decode(document, model, is_always_json=True)


def _is_tensor(value: Any) -> bool:
    """Count an incomplete tensor too, so that its sender is told what it lacks."""
    return isinstance(value, dict) and sum(key in value for key in _TENSOR_KEYS) > 1


def _is_envelope(document: Any) -> bool:
    return isinstance(document, dict) and "instances" in document


def check_no_parameter_among(names: Collection[str], model: ModelMetadata) -> None:
    for name in sorted(model.interface.parameters):
        if name in names:
            raise InvalidInput(
                f'put "{name}" under "parameters", beside "instances" in the body. '
                f"With an upload, make it a field of the form: -F {name}=VALUE"
            )


def from_envelope(document: Any, model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    if not _is_envelope(document) or not isinstance(document["instances"], list):
        raise InvalidInput(f"{_ENVELOPE}. Put even a single item in a list")
    if len(document) == 1:
        return DecodedRequest(document["instances"], {}, "instances[{}]", _v1_response)
    other_keys = [
        key
        for key in document
        if key not in ("instances", "parameters") and not on_error.is_key(key)
    ]
    check_no_parameter_among(other_keys, model)
    if "parameters" not in document:
        for key in other_keys[:100]:
            if key == "params" or nearest(key, ["parameters"], cutoff=0.8):
                raise InvalidInput(f'unknown key {quote(key)}. Did you mean "parameters"?')
    parameters = v2_rest.parameters_of(document)
    check_count("parameters", len(parameters))
    on_error.check_not_among(parameters, model.interface)
    fails_items = on_error.fails_items(document, model.interface)
    reply = on_error.response_with_errors if fails_items else _v1_response
    return DecodedRequest(document["instances"], parameters, "instances[{}]", reply, fails_items)


def _v1_response(answers: list[Any]) -> HttpResponse:
    return HttpResponse(b'{"predictions":%b}' % dump_answers(answers))


def _parser(model: ModelMetadata, route: WireFormat = WireFormat.PREDICTIONS) -> bodies.Parse:
    def check(place: Place, length: int, holder: Any) -> None:
        if place in ((None,), ("instances", None)):
            check_item_count(length, model.settings)
        elif route is WireFormat.PREDICTIONS:
            if place == ("inputs", None) and not model.interface.items.may_have_key("inputs"):
                check_item_count(length, model.settings)
        elif place == ("inputs", None) and route is not WireFormat.V2:
            if length > MAX_COUNTS["inputs"]:  # These may be items or tensors.
                check_item_count(length, model.settings)
        else:
            v2_rest.check_growth(place, length, holder)

    return lambda text: parse_request(text, check)


def _from_body(body: Part, model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    value = bodies.read_body(body, _parser(model))
    if type(value) is bytes and starts_like_json(value):
        is_unlabelled = bodies.media_type(body.content_type) == "application/octet-stream"
        value = _envelope_or_itself(value, model) if is_unlabelled else value
    return from_json(value, model)


def from_json(value: Any, model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    """Treat a list as many items, an envelope as what it holds, and the rest as one item."""
    if isinstance(value, list):
        return DecodedRequest(
            value, {}, "instances[{}]", lambda answers: HttpResponse(dump_answers(answers))
        )
    return _from_value(value, model)


def _from_form(
    fields: Mapping[str, Part], form_type: str, model: ModelMetadata
) -> DecodedRequest[HttpResponse]:
    form = {name: bodies.read_field(part, _parse_item, form_type) for name, part in fields.items()}
    name = _item_field(fields, model.interface)
    if name is None:
        return _single(Form(form), "form")
    value = form.pop(name)
    if isinstance(value, (LooseText, bytes)) and starts_like_json(fields[name].content):
        value = _envelope_or_itself(value, model)
    decoded = _from_value(value, model)
    if not form:
        return decoded
    on_error.check_not_among(form, model.interface)
    _check_not_nested(form, model.interface)
    return replace(decoded, parameters=merge_parameters(decoded.parameters, form))


def _check_not_nested(form: Mapping[str, Any], interface: Interface) -> None:
    """Refuse the handler's parameters inside a field `parameters`, where JSON has them."""
    if "parameters" in form and "parameters" not in interface.parameters:
        nested = parsed(form["parameters"])
        if isinstance(nested, dict) and (names := interface.parameters & nested.keys()):
            raise InvalidInput(f"give each parameter a field of its own: -F {min(names)}=VALUE")


def _item_field(fields: Mapping[str, Part], interface: Interface) -> str | None:
    """Name the field that holds the item, or return None if the whole form is the item."""
    if sole_value(fields):
        return next(iter(fields))
    items = interface.items
    if items.takes_object(fields) or not (items.takes_text or items.takes_bytes):
        return None
    others = [name for name in fields if name not in interface.parameters]
    names = [name for name in others if name in ITEM_FIELDS or fields[name].content_type]
    if len(names) != 1:
        return None
    # A task may take a file with more fields, such as "image" and "text", but never by these names.
    is_alone = len(others) == 1 or names[0] in (*ITEM_FIELDS, "file", "audio")
    return names[0] if is_alone or not items.has_task_fields else None


def _parse_item(text: str) -> Any:
    """Parse a form field's JSON. A list there is one item, so max_items does not apply."""
    return parse_request(text, lambda *_: None)


def _envelope_or_itself(value: str | bytes, model: ModelMetadata) -> Any:
    """Parse `{"instances": ...}` even from a file that the client did not label as JSON."""
    with suppress(InvalidInput):
        text = decode_text(value) if isinstance(value, bytes) else value
        if '"instances"' in text and text.lstrip().startswith("{"):
            document = _parser(model)(text)
            return document if _is_envelope(document) else value
    return value


def sole_value(fields: Mapping[str, Part]) -> Part | None:
    is_sole = len(fields) == 1 and next(iter(fields)) in ITEM_FIELDS
    return next(iter(fields.values())) if is_sole else None


def _from_value(value: Any, model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    if isinstance(value, dict):
        if "instances" in value:
            return from_envelope(value, model)
        if "inputs" in value and not model.interface.items.takes_object(value):
            return _from_inputs(value, model)
    return _single(value)


def _from_inputs(document: dict[str, Any], model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    inputs = document["inputs"]
    if isinstance(inputs, list) and inputs and _is_tensor(inputs[0]):
        return v2_rest.decode(document, model)
    return huggingface.decode(document, model)


def _single(item: Any, label: str = "input") -> DecodedRequest[HttpResponse]:
    return DecodedRequest(
        [item], {}, label, lambda answers: sole_response(answers[0]), is_sole=True
    )
