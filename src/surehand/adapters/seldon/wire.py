"""Reads and answers one request to Seldon's wrapper, over REST or gRPC.

Seldon is not a dependency, so its libraries are imported only when a request arrives.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any, Callable, Union

from surehand.adapters.seldon import messages
from surehand.adapters.seldon.messages import Message
from surehand.core.errors import ModelFailed, RequestError, summarize
from surehand.core.protocol import bodies
from surehand.core.protocol.headers import join_headers
from surehand.core.protocol.messages import (
    DecodedRequest,
    Part,
    check_body_size,
    dump_json,
    error_response,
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
        headers = join_headers(self._http.headers.items())
        self.stats = RequestStats.begin(request_id(headers.get(ID_HEADER)), headers)
        self._error_headers: Mapping[str, str] = {}
        flask.after_this_request(self._add_headers)

    def _add_headers(self, response: Any) -> Any:
        response.headers.update({**self._error_headers, **self.stats.headers()})
        return response

    def seconds_left(self) -> float:
        return math.inf

    def on_disconnect(self, callback: Callable[[], None]) -> None:
        """Flask does not report one."""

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
        self._error_headers = error_response(error).headers
        if self._is_unparsed:  # In this mode, Seldon reads no status from a returned value.
            raise as_seldon_exception(error)
        return _failure(error)


class _GrpcRequest:
    def __init__(self, sent: Any) -> None:
        self._sent = sent
        self._context = seldons_variable("context")  # Only this can set a status.
        headers = join_headers(self._context.invocation_metadata() if self._context else ())
        self.stats = RequestStats.begin(
            request_id(sent.meta.puid or headers.get(ID_HEADER)), headers
        )

    def seconds_left(self) -> float:
        seconds = self._context and self._context.time_remaining()
        return math.inf if seconds is None else float(seconds)

    def on_disconnect(self, callback: Callable[[], None]) -> None:
        """gRPC also calls it after the reply."""
        if self._context and not self._context.add_callback(callback):
            callback()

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


def seldons_variable(name: str) -> Any:
    """Find a variable of the Seldon code that called us, as it has no API to pass it to a model."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__package__") == "seldon_core" and name in frame.f_locals:
            return frame.f_locals[name]
        frame = frame.f_back
    return None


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
