"""Decodes a Seldon message, in its JSON form, and builds the reply."""

from __future__ import annotations

import base64
import json
from dataclasses import replace
from typing import Any, Callable

from surehand.core.errors import InvalidInput, quote
from surehand.core.protocol import decoding, on_error
from surehand.core.protocol.long_json import dump_answers
from surehand.core.protocol.messages import (
    DecodedRequest,
    check_count,
    check_item_count,
    dump_json,
)
from surehand.core.protocol.v2 import ModelMetadata, Tensor, items_of, outputs_of, whole
from surehand.core.response import Response
from surehand.core.schema.scalars import decode_base64
from surehand.core.schema.signature import SOLE_OUTPUT

Message = dict[str, Any]

_PAYLOADS = ("data", "strData", "binData", "jsonData")
_KINDS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}
_ON_ERROR_ADVICE = '"on_error" is out of place. Send {"meta": {"tags": {"on_error": "item"}}}'


def decode(message: Any, model: ModelMetadata) -> DecodedRequest[Message]:
    kinds = [kind for kind in _PAYLOADS if kind in message] if isinstance(message, dict) else []
    if len(kinds) != 1:
        raise InvalidInput(
            'expected a Seldon message, with one of "data", "strData", "binData" and "jsonData", '
            'such as {"data": {"ndarray": [...]}}'
        )
    decoded = _DECODERS[kinds[0]](message, model)
    check_item_count(len(decoded.items), model.settings)
    meta = _field(message, "meta", dict, {})
    tags = dict(_field(meta, "tags", dict, {}))
    parameters = {**_field(tags, "parameters", dict, {}), **decoded.parameters}
    check_count("parameters", len(parameters))
    for name in ("parameters", *sorted(model.interface.parameters - set(parameters))):
        if name in message or name in meta or (name in tags and name != "parameters"):
            raise InvalidInput(
                f'{quote(name)} is out of place. Send {{"meta": {{"tags": {{"parameters": ...}}}}}}'
            )
    outside_tags = {**message, **meta, **_field(message, "data", dict, {})}
    on_error.check_not_among(outside_tags, advice=_ON_ERROR_ADVICE)
    on_error.check_not_among(parameters, model.interface, _ON_ERROR_ADVICE)
    reports_in_tags = on_error.fails_items(tags, model.interface) and not decoded.fails_items
    # The graph's next model must not get this model's parameters, or its on_error.
    tags = {key: tags[key] for key in tags if key != "parameters" and not on_error.is_key(key)}
    passed_on = {"puid": meta.get("puid"), "tags": tags, "requestPath": meta.get("requestPath")}
    meta = _as_sent({key: value for key, value in passed_on.items() if value})

    def reply(answers: list[Any]) -> Message:
        if not reports_in_tags:
            return {**decoded.reply(answers), "meta": meta}
        kept, errors = on_error.split_errors(answers)
        return {
            **decoded.reply(kept),
            "meta": {**meta, "tags": _as_sent({**tags, "errors": errors})},
        }

    fails_items = reports_in_tags or decoded.fails_items
    return replace(decoded, parameters=parameters, reply=reply, fails_items=fails_items)


def _field(holder: Message, key: str, kind: type, default: Any = None) -> Any:
    value = default if holder.get(key) is None else holder[key]
    if not isinstance(value, kind):
        raise InvalidInput(f'"{key}" must be {_KINDS[kind]}')
    return value


def _as_sent(value: Any) -> Any:
    """Convert a value to plain JSON types. Seldon's encoder fails on bytes and writes NaN."""
    return json.loads(dump_json(value))


def _from_data(message: Message, model: ModelMetadata) -> DecodedRequest[Message]:
    data = _field(message, "data", dict)
    if "ndarray" in data:
        rows = _field(data, "ndarray", list)
        if rows and all(type(row) is list and list(map(type, row)) == [str] for row in rows):
            # Treat one column of text as a tensor, so that a handler of `str` gets each cell.
            rows = items_of([Tensor("ndarray", "BYTES", [len(rows), 1], rows)], model.settings)
        return DecodedRequest(rows, {}, "ndarray[{}]", _as_ndarray)
    if "tensor" not in data:
        raise InvalidInput('"data" needs "ndarray" or "tensor"')
    sent = _field(data, "tensor", dict)
    shape, values = _field(sent, "shape", list), _field(sent, "values", list, [])
    tensor = Tensor("tensor", "FP64", list(map(whole, shape)), values)
    return DecodedRequest(items_of([tensor], model.settings), {}, "tensor[{}]", _as_tensor)


def _as_ndarray(answers: list[Any]) -> Message:
    return {"data": {"names": [], "ndarray": json.loads(dump_answers(answers))}}


def _as_tensor(answers: list[Any]) -> Message:
    """Reply with a tensor, or with an ndarray unless all answers are finite and of one shape."""
    if not any(answer is None or isinstance(answer, (dict, Response)) for answer in answers):
        (output,) = outputs_of(answers, {} if answers else {SOLE_OUTPUT: "FP64"})
        if output.datatype not in ("BYTES", "BOOL"):
            values = _as_sent(output.values())
            if None not in values:
                tensor = {"shape": list(output.shape), "values": values}
                return {"data": {"names": [], "tensor": tensor}}
    return _as_ndarray(answers)


def _from_text(message: Message, model: ModelMetadata) -> DecodedRequest[Message]:
    return DecodedRequest([_field(message, "strData", str)], {}, "strData", _as_its_own_kind)


def _from_binary(message: Message, model: ModelMetadata) -> DecodedRequest[Message]:
    """Decode `binData`. Text and bytes hold base64, and a bytearray from gRPC is the content."""
    sent = message["binData"]
    if not isinstance(sent, bytearray):
        text = sent.decode() if isinstance(sent, bytes) else _field(message, "binData", str)
        sent = decode_base64(text)
    return DecodedRequest([bytes(sent)], {}, "binData", _as_its_own_kind)


def _as_its_own_kind(answers: list[Any]) -> Message:
    (answer,) = answers
    if isinstance(answer, bytes):
        return {"binData": base64.b64encode(answer).decode()}
    return {"strData": answer} if isinstance(answer, str) else {"jsonData": _as_sent(answer)}


def _from_json(message: Message, model: ModelMetadata) -> DecodedRequest[Message]:
    decoded = decoding.from_json(message["jsonData"], model)

    def reply(answers: list[Any]) -> Message:
        if decoded.is_sole and isinstance(answers[0], Response):
            return {"jsonData": _as_sent(answers[0])}  # Seldon can only answer with a message.
        return {"jsonData": json.loads(decoded.reply(answers).body)}

    return DecodedRequest(
        decoded.items, decoded.parameters, decoded.item_label, reply, decoded.fails_items
    )


_DECODERS: dict[str, Callable[[Message, ModelMetadata], DecodedRequest[Message]]] = dict(
    zip(_PAYLOADS, (_from_data, _from_text, _from_binary, _from_json))
)
