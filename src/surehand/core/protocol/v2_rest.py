"""The Open Inference Protocol over HTTP: JSON, and the binary tensor extension."""

from __future__ import annotations

import math
import re
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

from surehand.core.errors import InvalidInput, quote
from surehand.core.protocol import on_error
from surehand.core.protocol.bodies import read_json
from surehand.core.protocol.long_json import Place, dump_pieces, parse_request
from surehand.core.protocol.messages import (
    DecodedRequest,
    HttpResponse,
    Part,
    check_count,
    dump_json,
)
from surehand.core.protocol.v2 import (
    MAX_RANK,
    PIECE,
    ModelMetadata,
    Tensor,
    check_rank,
    decode_tensors,
    is_size,
    json_tensor,
    whole,
)
from surehand.core.schema.raw import unpack

HEAD_LENGTH = "inference-header-content-length"
_KINDS = {str: "text", list: "a list", dict: "an object", int: "a whole number"}


def decode_binary(
    body: bytes, head_length: str, model: ModelMetadata
) -> DecodedRequest[HttpResponse]:
    if not re.fullmatch(r"\s*[0-9]{1,12}\s*", head_length) or not 0 < int(head_length) <= len(body):
        raise InvalidInput("Inference-Header-Content-Length must count the bytes of the JSON head")
    head = read_json(Part(body[: int(head_length)]), partial(parse_request, check=check_growth))
    return decode(head, model, memoryview(body)[int(head_length) :])


def check_growth(place: Place, length: int, holder: Any) -> None:
    """Apply the limits of `decode` early, while a long request is still being parsed."""
    if place in (("inputs", None), ("outputs", None), ("parameters", ...)):
        check_count(place[0], length)
    elif place == ("inputs", None, "shape", None):
        check_rank(length)
    elif place == ("inputs", None, "data", None) and type(holder.get("shape")) is list:
        shape = holder["shape"][:MAX_RANK]
        if all(map(is_size, shape)) and length > math.prod(filter(None, shape)):
            owner = f"input {quote(holder.get('name', ''))}"
            raise InvalidInput(f"{owner}: data has more values than its shape needs")


def decode(
    document: Any, model: ModelMetadata, binary: memoryview | None = None
) -> DecodedRequest[HttpResponse]:
    inputs = read_inputs(document, binary)
    on_error.check_not_among(document)
    parameters = parameters_of(document)
    all_binary = parameters.get("binary_data_output") is True
    wants_binary = {
        _field(output, "name", str, "an output"): parameters_of(output).get(
            "binary_data", all_binary
        )
        for output in _field(document, "outputs", list, "the request", [])
    }
    request_id = _field(document, "id", str, "the request", "") or str(uuid.uuid4())

    def write(outputs: list[Tensor]) -> HttpResponse:
        blobs = {
            each.name: each.binary() for each in outputs if wants_binary.get(each.name, all_binary)
        }
        described = b",".join(
            [
                dump_json(_binary_head(each, len(blobs[each.name])))
                if each.name in blobs
                else _dump_tensor(each)
                for each in outputs
            ]
        )
        head = b'{"model_name":%b,"id":%b,"outputs":[%b]}' % (
            dump_json(model.name),
            dump_json(request_id),
            described,
        )
        if not blobs:
            return HttpResponse(head)
        headers = {"content-type": "application/octet-stream", HEAD_LENGTH: str(len(head))}
        return HttpResponse(b"".join([head, *blobs.values()]), headers=headers)

    return decode_tensors(inputs, parameters, list(wants_binary), model, write)


def read_inputs(document: Any, binary: memoryview | None = None) -> list[Tensor]:
    tensors, start = [], 0
    entries = _field(document, "inputs", list, "a v2 request")
    check_count("inputs", len(entries))
    for entry in entries:
        name = _field(entry, "name", str, "an input")
        owner = f"input {quote(name)}"
        size = _field(parameters_of(entry), "binary_data_size", int, owner, -1)
        if size < 0 or (binary is None and "data" in entry):
            is_bare = isinstance(entry.get("data"), (str, int, float))  # MLServer takes these.
            data = [entry["data"]] if is_bare else _field(entry, "data", list, owner)
        elif binary is None or start + size > len(binary):
            raise InvalidInput(f"{owner}: binary_data_size is more than follows the JSON head")
        else:
            data, start = bytes(binary[start : start + size]), start + size
        datatype = _field(entry, "datatype", str, owner).strip().upper()
        shape = list(map(whole, _field(entry, "shape", list, owner)[: MAX_RANK + 1]))
        tensors.append(Tensor(name, datatype, shape, data))
    if binary is not None and start != len(binary):
        raise InvalidInput("more bytes follow the JSON head than binary_data_size accounts for")
    return tensors


def parameters_of(document: Any) -> dict[str, Any]:
    parameters: dict[str, Any] = _field(document, "parameters", dict, "the request", {})
    return parameters


def _field(document: Any, key: str, kind: type, owner: str, default: Any = None) -> Any:
    if not isinstance(document, dict):
        raise InvalidInput(f'{owner} must be an object with "{key}"')
    value = default if document.get(key) is None else document[key]
    if type(value) is not kind:
        raise InvalidInput(f'{owner} needs "{key}" as {_KINDS[kind]}')
    return value


def as_json(tensor: Tensor) -> dict[str, Any]:
    if tensor.datatype == "BYTES" and not all(isinstance(each, str) for each in tensor.values()):
        tensor = json_tensor(tensor.name, tensor.shape, tensor.values())
    described = {"name": tensor.name, "shape": list(tensor.shape), "datatype": tensor.datatype}
    parameters = {"parameters": tensor.parameters} if tensor.parameters else {}
    return {**described, **parameters, "data": tensor.values()}


def _dump_tensor(tensor: Tensor) -> bytes:
    data, step = tensor.data, 8 * PIECE  # The step is a multiple of every datatype's size.
    if not isinstance(data, bytes) or len(data) <= step:
        return dump_json(as_json(tensor))
    described = as_json(replace(tensor, data=b""))
    del described["data"]
    pieces = (unpack(tensor.datatype, data[at : at + step]) for at in range(0, len(data), step))
    return b'%b,"data":%b}' % (dump_json(described)[:-1], dump_pieces(pieces))


def _binary_head(tensor: Tensor, size: int) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "datatype": tensor.datatype,
        "parameters": {**tensor.parameters, "binary_data_size": size},
    }
