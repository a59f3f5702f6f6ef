"""The Open Inference Protocol over HTTP: JSON, and the binary tensor extension."""

from __future__ import annotations

import re
import uuid
from typing import Any

from surehand.errors import InvalidInput, quote
from surehand.protocol.bodies import read_json
from surehand.protocol.columns import json_tensor
from surehand.protocol.messages import Call, Part, Response, dump_json
from surehand.protocol.tensors import Tensor, whole
from surehand.protocol.v2 import Endpoint, make_call

HEAD_LENGTH = "inference-header-content-length"
_KINDS = {str: "text", list: "a list", dict: "an object", int: "a whole number"}


def decode_binary(body: bytes, head_length: str, model: Endpoint) -> Call[Response]:
    if not re.fullmatch(r"\s*[0-9]{1,12}\s*", head_length) or not 0 < int(head_length) <= len(body):
        raise InvalidInput("Inference-Header-Content-Length must count the bytes of the JSON head")
    head = read_json(Part(body[: int(head_length)]))
    return decode(head, model, memoryview(body)[int(head_length) :])


def decode(document: Any, model: Endpoint, binary: memoryview | None = None) -> Call[Response]:
    inputs = read_inputs(document, binary)
    parameters = parameters_of(document)
    all_binary = parameters.get("binary_data_output") is True
    wants_binary = {
        _field(output, "name", str, "an output"): parameters_of(output).get(
            "binary_data", all_binary
        )
        for output in _field(document, "outputs", list, "the request", [])
    }
    request_id = _field(document, "id", str, "the request", "") or str(uuid.uuid4())

    def write(outputs: list[Tensor]) -> Response:
        blobs = {
            each.name: each.binary() for each in outputs if wants_binary.get(each.name, all_binary)
        }
        described = [
            _binary_head(each, len(blobs[each.name])) if each.name in blobs else as_json(each)
            for each in outputs
        ]
        head = dump_json({"model_name": model.name, "id": request_id, "outputs": described})
        if not blobs:
            return Response(head)
        headers = {"content-type": "application/octet-stream", HEAD_LENGTH: str(len(head))}
        return Response(b"".join([head, *blobs.values()]), headers=headers)

    return make_call(inputs, parameters, list(wants_binary), model, write)


def read_inputs(document: Any, binary: memoryview | None = None) -> list[Tensor]:
    tensors, start = [], 0
    for entry in _field(document, "inputs", list, "a v2 request"):
        name = _field(entry, "name", str, "an input")
        owner = f"input {quote(name)}"
        size = _field(parameters_of(entry), "binary_data_size", int, owner, -1)
        if size < 0 or (binary is None and "data" in entry):
            data = _field(entry, "data", list, owner)
        elif binary is None or start + size > len(binary):
            raise InvalidInput(f"{owner}: binary_data_size is more than follows the JSON head")
        else:
            data, start = bytes(binary[start : start + size]), start + size
        datatype = _field(entry, "datatype", str, owner).strip().upper()
        shape = list(map(whole, _field(entry, "shape", list, owner)))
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
    if tensor.datatype == "BYTES" and any(isinstance(each, bytes) for each in tensor.values()):
        tensor = json_tensor(tensor.name, tensor.shape, tensor.values())
    described = {"name": tensor.name, "shape": list(tensor.shape), "datatype": tensor.datatype}
    parameters = {"parameters": tensor.parameters} if tensor.parameters else {}
    return {**described, **parameters, "data": tensor.values()}


def _binary_head(tensor: Tensor, size: int) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "shape": list(tensor.shape),
        "datatype": tensor.datatype,
        "parameters": {**tensor.parameters, "binary_data_size": size},
    }
