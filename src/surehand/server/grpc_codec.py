"""Reading a gRPC call, and the Open Inference Protocol's messages to and from tensors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet
from grpc import StatusCode
from grpc_interceptor.exceptions import GrpcException

from surehand.core.errors import InvalidInput, RequestError, quote
from surehand.core.protocol.headers import join_headers
from surehand.core.protocol.messages import check_body_size, check_count, grpc_status
from surehand.core.protocol.v2 import Tensor, element_bytes
from surehand.core.telemetry import RequestStats, request_id
from surehand.server.auth import ApiKey, drop_redacted
from surehand.server.grpc_messages import pb
from surehand.server.metrics import count_unrouted
from surehand.workers.pool import WorkerPool
from surehand.workers.request import InflightRequest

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
# The field number and wire type of two kinds of parameter that Triton's clients send, and that
# KServe's definition of the message lacks.
_TRITON_DOUBLE, _TRITON_UINT64 = (4, 1), (5, 0)


class GrpcError(GrpcException):  # type: ignore[misc]
    """A request's error, in the form that kserve's own interceptor passes on to the caller."""

    def __init__(self, error: RequestError) -> None:
        self.error = error
        name, details = grpc_status(error)
        super().__init__(details, StatusCode[name])


def count_refusal(error: RequestError) -> None:
    """Log and count a call that reached no model."""
    count_unrouted(RequestStats(request_id(None)), error)


def call_headers(context: Any, key: ApiKey | None) -> dict[str, str]:
    """Return a call's metadata, without the API key."""
    metadata = context.invocation_metadata()
    return drop_redacted(join_headers(key.redact(metadata) if key else metadata))


def admit(pool: WorkerPool, request: InflightRequest, size: int) -> None:
    """Count a message of `size` bytes against the pool's limits, or refuse it."""
    check_body_size(size, pool.settings)
    pool.check_capacity()
    request.hold_bytes(size)


class InferMessage:
    """A `ModelInferRequest`. `parameters` replaces the message's own."""

    def __init__(self, message: Any, parameters: Mapping[str, Any] | None = None) -> None:
        self.id: str = message.id
        self._message = message
        self._parameters = message.parameters if parameters is None else parameters

    def size(self) -> int:
        return int(self._message.ByteSize())

    def inputs(self) -> list[Tensor]:
        inputs, raw = self._message.inputs, list(self._message.raw_input_contents)
        check_count("inputs", len(inputs))
        if raw and len(raw) != len(inputs):
            raise InvalidInput("raw_input_contents must have one entry for each input")
        contents = raw or map(_contents, inputs)
        return [
            Tensor(each.name, each.datatype.upper(), list(each.shape), data)
            for each, data in zip(inputs, contents)
        ]

    def parameters(self) -> dict[str, Any]:
        check_count("parameters", len(self._parameters))
        return {name: _value(name, each) for name, each in self._parameters.items()}

    def output_names(self) -> list[str]:
        check_count("outputs", len(self._message.outputs))
        return [output.name for output in self._message.outputs]

    def writer(self, model: str) -> Callable[[list[Tensor]], Any]:
        """Return a function that makes the `ModelInferResponse`, raw if the request was."""
        return partial(_write, self.id, model, bool(self._message.raw_input_contents))


def _contents(tensor: Any) -> list[Any]:
    datatype = tensor.datatype.upper()
    if datatype in ("FP16", "BF16") and 0 not in tensor.shape:
        raise InvalidInput(f"input {quote(tensor.name)}: send {datatype} in raw_input_contents")
    field = _CONTENTS.get(datatype)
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


def _write(request_id: str, name: str, as_raw: bool, outputs: list[Tensor]) -> Any:
    response = pb.ModelInferResponse(id=request_id, model_name=name)
    as_raw = as_raw or any(tensor.datatype not in _CONTENTS for tensor in outputs)
    for tensor in outputs:
        tensor_name = element_bytes(tensor.name).decode()
        output = response.outputs.add(
            name=tensor_name, datatype=tensor.datatype, shape=tensor.shape
        )
        for key, text in tensor.parameters.items():
            output.parameters[key].string_param = text
        if as_raw:
            response.raw_output_contents.append(tensor.binary())
        else:
            values = tensor.values()
            contents = getattr(output.contents, _CONTENTS[tensor.datatype])
            contents.extend(map(element_bytes, values) if tensor.datatype == "BYTES" else values)
    return response
