"""Reads and answers one request to Seldon's wrapper, over REST or gRPC.

Seldon is not a dependency, so its libraries are imported only when a request arrives.
"""

from __future__ import annotations

import inspect
import math
from importlib import import_module
from typing import Any, Union

from surehand.adapters.seldon import messages
from surehand.adapters.seldon.messages import Message
from surehand.core.errors import ModelFailed, RequestError, summarize
from surehand.core.protocol import bodies
from surehand.core.protocol.messages import (
    DecodedRequest,
    Part,
    check_body_size,
    dump_json,
    grpc_status,
)
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.text import check_nesting
from surehand.core.telemetry import ID_HEADER, RequestStats, request_id


class _RestRequest:
    def __init__(self, sent: Any) -> None:
        self._sent = sent
        flask = import_module("flask")
        self._http = flask.request
        self._is_unparsed = import_module("seldon_core.wrapper").PAYLOAD_PASSTHROUGH
        self.stats = RequestStats(request_id(self._http.headers.get(ID_HEADER)))
        flask.after_this_request(self._add_headers)

    def _add_headers(self, response: Any) -> Any:
        response.headers.update(self.stats.headers())
        return response

    def seconds_left(self) -> float:
        return math.inf

    def decode(self, model: ModelMetadata) -> DecodedRequest[Message]:
        check_body_size(self._http.content_length or len(self._http.get_data()), model.settings)
        message = self._sent
        # Seldon parses a form even with PAYLOAD_PASSTHROUGH.
        if self._is_unparsed and not isinstance(message, dict):
            content = message.encode() if isinstance(message, str) else message
            message = bodies.read_json(Part(content, self._http.content_type or ""))
        check_nesting(message)
        return messages.decode(message, model)

    def send(self, message: Message) -> Any:
        return dump_json(message) if self._is_unparsed else message

    def fail(self, error: RequestError) -> Message:
        if self._is_unparsed:  # In this mode, Seldon reads no status from a returned value.
            raise as_seldon_exception(error)
        return _failure(error)


class _GrpcRequest:
    def __init__(self, sent: Any) -> None:
        self._sent = sent
        self._context = _grpc_context()
        self.stats = RequestStats(request_id(sent.meta.puid))

    def seconds_left(self) -> float:
        seconds = self._context and self._context.time_remaining()
        return math.inf if seconds is None else float(seconds)

    def decode(self, model: ModelMetadata) -> DecodedRequest[Message]:
        check_body_size(self._sent.ByteSize(), model.settings)
        return messages.decode(_from_protobuf(self._sent), model)

    def send(self, message: Message) -> Any:
        try:
            parse = import_module("google.protobuf.json_format").ParseDict
            return parse(message, type(self._sent)())
        except Exception as error:
            raise ModelFailed(f"protobuf cannot carry an answer: {summarize(error)}") from None

    def fail(self, error: RequestError) -> Any:
        name, details = grpc_status(error)
        if self._context:
            self._context.abort(import_module("grpc").StatusCode[name], details)
        raise RuntimeError(details)  # The caller gets UNKNOWN, with the details in its text.


SeldonRequest = Union[_RestRequest, _GrpcRequest]


def wrap_request(request: Any) -> SeldonRequest:
    return _GrpcRequest(request) if hasattr(request, "ListFields") else _RestRequest(request)


def _failure(error: RequestError) -> Message:
    status = {"code": error.status, "info": str(error), "reason": error.code, "status": "FAILURE"}
    return {"status": status}


def as_seldon_exception(error: RequestError) -> Exception:
    kind = import_module("seldon_core.flask_utils").SeldonMicroserviceException
    exception = kind(str(error), error.status, reason=error.code)
    exception.to_dict = lambda: _failure(error)  # Seldon's own version always gives the code -1.
    return exception  # type: ignore[no-any-return]


def _grpc_context() -> Any:
    """Find the gRPC context on the stack.

    Only the context can set a status, and Seldon has no API that passes it to the model.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "seldon_core.wrapper":
        frame = frame.f_back
    return frame.f_locals.get("context") if frame else None


def _from_protobuf(value: Any) -> Any:
    """Convert a message to its JSON form.

    protobuf's own converter refuses NaN, and would copy all bytes to base64.
    """
    if isinstance(value, (str, int, float)):
        return value
    if isinstance(value, bytes):
        return bytearray(value)
    if not hasattr(value, "ListFields"):  # This is a map or a repeated field.
        if hasattr(value, "keys"):
            return {key: _from_protobuf(value[key]) for key in value}
        return list(map(_from_protobuf, value))
    name = value.DESCRIPTOR.full_name
    if name == "google.protobuf.Value":
        kind = value.WhichOneof("kind")
        return None if kind in (None, "null_value") else _from_protobuf(getattr(value, kind))
    if name == "google.protobuf.ListValue":
        return _from_protobuf(value.values)
    if name == "google.protobuf.Struct":
        return _from_protobuf(value.fields)
    return {field.name: _from_protobuf(each) for field, each in value.ListFields()}
