"""TorchServe's two gRPC methods, `Predictions` and `ModelInfer`.

Its Java front end translates `ModelInfer` to and from JSON. In a request, it drops parameters and
raw contents, and turns BYTES into base64. In a reply, it ignores the status, and it kills the
worker if a field is missing or null.
"""

from __future__ import annotations

import base64
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from surehand.adapters.torchserve import kserve_wrapper
from surehand.core.errors import InvalidInput, RequestError
from surehand.core.protocol import bodies, decoding, v2_rest
from surehand.core.protocol.decoding import HttpRequest, WireFormat
from surehand.core.protocol.messages import (
    JSON,
    DecodedRequest,
    HttpResponse,
    Part,
    check_body_size,
    dump_json,
    error_document,
)
from surehand.core.protocol.v2 import ModelMetadata, Tensor, decode_tensors
from surehand.core.schema.text import parse_json, starts_like_json

_JAVA_FLOATS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_UNSIGNED_BITS = {"UINT32": 32, "UINT64": 64}


def decode_predictions(
    fields: dict[str, Part], model: ModelMetadata
) -> DecodedRequest[HttpResponse]:
    body = decoding.sole_value(fields)
    document = _v2_request(body) if body else None
    if body is None or document is None:
        return decoding.decode(HttpRequest(WireFormat.PREDICTIONS, body or fields), model)
    check_body_size(len(body.content), model.settings)
    kserve_wrapper.restore(document)
    return v2_rest.decode(document, model)


def _v2_request(body: Part) -> Any:
    """Return the parsed body if it is a v2 request, or else None."""
    if starts_like_json(body.content):
        with suppress(InvalidInput):
            document = bodies.read_json(body)
            return document if v2_rest.read_inputs(document) else None
    return None


def decode_model_infer(document: Any, model: ModelMetadata) -> DecodedRequest[HttpResponse]:
    for entry in document["inputs"]:
        if not entry.get("data") and math.prod(entry["shape"][:32]):
            raise InvalidInput(
                "TorchServe's gRPC drops raw_input_contents and FP16 or BF16. "
                "Send each tensor's contents"
            )
    inputs = [_as_sent(tensor) for tensor in v2_rest.read_inputs(document)]

    def write(outputs: list[Tensor]) -> HttpResponse:
        return HttpResponse(
            _reply([_for_java(each) for each in outputs], document["id"], model.name)
        )

    return decode_tensors(inputs, {}, [], model, write)


def error_reply(error: RequestError) -> bytes:
    output = {"name": "error", "datatype": "BYTES", "shape": [1], "data": [error_document(error)]}
    return _reply([output], "", "")


def _reply(outputs: list[dict[str, Any]], request_id: str, name: str) -> bytes:
    return dump_json(
        {"id": request_id, "model_name": name, "model_version": "", "outputs": outputs}
    )


def _as_sent(tensor: Tensor) -> Tensor:
    if tensor.datatype == "BYTES":
        return replace(tensor, data=[base64.b64decode(each) for each in tensor.values()])
    if tensor.datatype in _UNSIGNED_BITS:  # Java holds these as signed numbers.
        modulus = 2 ** _UNSIGNED_BITS[tensor.datatype]
        return replace(tensor, data=[each % modulus for each in tensor.values()])
    return tensor


def _for_java(tensor: Tensor) -> dict[str, Any]:
    output = v2_rest.as_json(tensor)
    data = output["data"]
    if output.pop("parameters", {}).get("content_type") == JSON:
        # The front end writes every BYTES element as JSON, which would quote these twice.
        data = [parse_json(each) for each in data]
    elif tensor.datatype.startswith("FP"):
        data = [each if math.isfinite(each) else _JAVA_FLOATS[str(each)] for each in data]
    elif tensor.datatype in _UNSIGNED_BITS:
        modulus = 2 ** _UNSIGNED_BITS[tensor.datatype]
        data = [each - modulus if each >= modulus // 2 else each for each in data]
    datatype = "FP32" if tensor.datatype == "FP16" else tensor.datatype
    return {**output, "datatype": datatype, "data": data}
