"""gRPC for a classic handler: as in KServe's TorchServe runtime, it gets the call as v2 JSON."""

from __future__ import annotations

import base64
import json
import math
from dataclasses import replace
from functools import partial
from typing import Any

from surehand.classic.spec import call_for, new_request_id
from surehand.core.errors import ModelFailed
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part
from surehand.core.protocol.tensors import Tensor, items_of, pack
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.protocol.v2_rest import read_inputs
from surehand.server import grpc_codec
from surehand.torchserve_files.registration import Registration


def decode(registration: Registration, request: Any, model: ModelMetadata) -> DecodedRequest[Any]:
    envelope = registration.envelope_on(is_v2=True)
    inputs = [_as_json(tensor, model) for tensor in grpc_codec.inputs_of(request)]
    body = json.dumps({"id": request.id, "inputs": inputs}).encode()
    call = call_for(new_request_id(), {}, [("data", Part(body))], envelope)
    write = partial(grpc_codec.write, request.id, model.name, bool(request.raw_input_contents))
    return replace(call, reply=lambda answers: write(_outputs(call.reply(answers))))


def _as_json(tensor: Tensor, model: ModelMetadata) -> dict[str, Any]:
    """That runtime does not check a shape, and its clients send a file with the shape [-1]."""
    if tensor.datatype == "BYTES":
        elements = tensor.data
        if isinstance(elements, bytes):
            flat = replace(tensor, shape=[abs(math.prod(tensor.shape))])
            elements = items_of([flat], model.settings)
        values = [base64.b64encode(each).decode() for each in elements]
    else:
        if isinstance(tensor.data, bytes):
            items_of([tensor], model.settings)  # To refuse bytes that do not fill the shape
        values = tensor.values()
    return {"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype, "data": values}


def _outputs(response: HttpResponse) -> list[Tensor]:
    try:
        return [
            _packed(each) for each in read_inputs({"inputs": json.loads(response.body)["outputs"]})
        ]
    except (ValueError, LookupError, TypeError):
        raise ModelFailed(
            "the handler's answer is not v2 JSON, so gRPC cannot carry it. "
            "Set service_envelope=kservev2, or use HTTP"
        ) from None


def _packed(tensor: Tensor) -> Tensor:
    if tensor.datatype == "BYTES":
        return replace(tensor, data=list(map(str, tensor.data)))
    data = pack(tensor.datatype, tensor.values())
    if data is None:
        raise ValueError(tensor.name)
    return replace(tensor, data=data)
