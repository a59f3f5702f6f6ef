"""gRPC for a classic handler: as in KServe's TorchServe runtime, it gets the call as v2 JSON."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from typing import Any

from surehand.classic.routes import Target
from surehand.classic.spec import call_for, new_request_id
from surehand.config.registration import Registration
from surehand.errors import InvalidInput, ModelFailed, quote
from surehand.protocol.messages import Call, Part, Response
from surehand.protocol.tensors import Tensor, items_of, pack
from surehand.protocol.v2 import Endpoint
from surehand.protocol.v2_rest import read_inputs
from surehand.schema.raw import natural
from surehand.server import rpc


def decode(registration: Registration, request: Any, model: Endpoint) -> Call[Any]:
    envelope = Target(model.name, is_v2=True).envelope(registration.envelope)
    inputs = [_as_json(tensor, model) for tensor in rpc.inputs_of(request)]
    body = json.dumps({"id": request.id, "inputs": inputs}).encode()
    call = call_for(new_request_id(), {}, [("data", Part(body))], envelope)
    write = partial(rpc.write, request.id, model.name, bool(request.raw_input_contents))
    return replace(call, reply=lambda answers: write(_outputs(call.reply(answers))))


def _as_json(tensor: Tensor, model: Endpoint) -> dict[str, Any]:
    values = natural(items_of([tensor], model.settings))
    for _ in tensor.shape[1:]:
        values = [each for row in values for each in (row if isinstance(row, list) else [row])]
    if any(isinstance(each, bytes) for each in values):
        raise InvalidInput(f"input {quote(tensor.name)}: JSON carries only text. Send base64")
    return {"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype, "data": values}


def _outputs(response: Response) -> list[Tensor]:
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
