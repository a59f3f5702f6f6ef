"""The Open Inference Protocol over gRPC."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet
from grpc import StatusCode
from grpc_interceptor.exceptions import GrpcException
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb

from surehand.core.errors import InvalidInput, RequestError, quote
from surehand.core.protocol.limits import check_body_size, check_count
from surehand.core.protocol.messages import DecodedRequest, grpc_status
from surehand.core.protocol.tensors import Tensor, element_bytes
from surehand.core.protocol.v2 import ModelMetadata, decode_tensors
from surehand.core.telemetry.request_stats import RequestStats
from surehand.workers.pool import WorkerPool

Decode = Callable[[Any, ModelMetadata], DecodedRequest[Any]]

_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
# The number and wire type of the two kinds of parameter that KServe's definition lacks.
_TRITON_DOUBLE, _TRITON_UINT64 = (4, 1), (5, 0)


class Refusal(GrpcException):  # type: ignore[misc]
    """A request's error, in the form that KServe's gRPC interceptor passes on."""

    def __init__(self, error: RequestError) -> None:
        self.error = error
        name, details = grpc_status(error)
        super().__init__(details, StatusCode[name])


async def infer(pool: WorkerPool, request: Any, decode: Decode, stats: RequestStats) -> Any:
    """From a `ModelInferRequest` to its `ModelInferResponse`."""
    try:
        with pool.visit(stats) as visit:
            size = request.ByteSize()
            check_body_size(size, pool.settings)
            pool.check_room()
            visit.hold_bytes(size)
            return await pool.answer(visit, partial(decode, request))
    except RequestError as error:
        raise Refusal(error) from None


def decode(
    parameters: Mapping[str, Any], request: Any, model: ModelMetadata
) -> DecodedRequest[Any]:
    inputs = inputs_of(request)
    check_count("outputs", len(request.outputs))
    check_count("parameters", len(parameters))
    given = {name: _value(name, each) for name, each in parameters.items()}
    wanted = [output.name for output in request.outputs]
    reply = partial(write, request.id, model.name, bool(request.raw_input_contents))
    return decode_tensors(inputs, given, wanted, model, reply)


def inputs_of(request: Any) -> list[Tensor]:
    check_count("inputs", len(request.inputs))
    raw = list(request.raw_input_contents)
    if raw and len(raw) != len(request.inputs):
        raise InvalidInput("raw_input_contents must have one entry for each input")
    return [
        Tensor(
            each.name, each.datatype.upper(), list(each.shape), raw[at] if raw else _contents(each)
        )
        for at, each in enumerate(request.inputs)
    ]


def _contents(tensor: Any) -> list[Any]:
    field = _CONTENTS.get(tensor.datatype.upper())
    return list(getattr(tensor.contents, field)) if field else []


def _value(name: str, parameter: Any) -> Any:
    if not isinstance(parameter, pb.InferParameter):
        return parameter
    if choice := parameter.WhichOneof("parameter_choice"):
        return getattr(parameter, choice)
    for field in UnknownFieldSet(parameter):
        if (field.field_number, field.wire_type) == _TRITON_DOUBLE:
            return struct.unpack("<d", struct.pack("<Q", field.data))[0]
        if (field.field_number, field.wire_type) == _TRITON_UINT64:
            return field.data
    raise InvalidInput(f"the parameter {quote(name)} has no value. Send a float as a string")


def write(request_id: str, name: str, as_raw: bool, outputs: list[Tensor]) -> Any:
    response = pb.ModelInferResponse(id=request_id, model_name=name)
    as_raw = as_raw or any(tensor.datatype not in _CONTENTS for tensor in outputs)
    for tensor in outputs:
        title = element_bytes(tensor.name).decode()
        output = response.outputs.add(name=title, datatype=tensor.datatype, shape=tensor.shape)
        for key, text in tensor.parameters.items():
            output.parameters[key].string_param = text
        if as_raw:
            response.raw_output_contents.append(tensor.binary())
        else:
            values = tensor.values()
            contents = getattr(output.contents, _CONTENTS[tensor.datatype])
            contents.extend(map(element_bytes, values) if tensor.datatype == "BYTES" else values)
    return response
