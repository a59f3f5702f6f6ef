"""Errors as TorchServe's gRPC services word them: a message, and a Java class on the next line."""

from __future__ import annotations

import json

from grpc import StatusCode
from grpc_interceptor.exceptions import GrpcException

from surehand.classic.replies import TorchServeError, torchserve_error_response
from surehand.core.errors import NotReady, QueueFull, RequestError

_MAX_MESSAGE_BYTES = 2400  # Clients allow 8 KB of details, in which a byte can take three.

# The exceptions that are not in the package `http`.
_PACKAGES = {
    "DownloadArchiveException": "archive",
    "InvalidModelException": "archive.model",
    "ModelException": "archive.model",
    "ModelNotFoundException": "archive.model",
    "ModelVersionNotFoundException": "archive.model",
}
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    409: StatusCode.ABORTED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    416: StatusCode.OUT_OF_RANGE,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}


def code_for(http_status: int) -> StatusCode:
    is_callers_fault = 400 <= http_status < 500
    other = StatusCode.FAILED_PRECONDITION if is_callers_fault else StatusCode.INTERNAL
    return _CODES.get(http_status, other)


def to_grpc_exception(error: RequestError, code: StatusCode, last_line: str = "") -> GrpcException:
    """Take the message, and by default the class, from the body that HTTP would have sent."""
    body = json.loads(torchserve_error_response(error).body or "{}")
    message = body.get("message", str(error)).encode(errors="replace")[:_MAX_MESSAGE_BYTES]
    last_line = last_line or _java_class(body["type"])
    return GrpcException(f"{message.decode(errors='ignore')}\n{last_line}", code)


def handler_failure(error: RequestError) -> GrpcException:
    """Translate the failure of a call whose model was found."""
    if error.code in (QueueFull.code, NotReady.code):
        return to_grpc_exception(error, StatusCode.INTERNAL, "InternalServerException.()")
    status = torchserve_error_response(error).status
    if isinstance(error, TorchServeError) and status == 507:
        status = 413  # A handler's 413 becomes a 507 only over HTTP.
    return to_grpc_exception(error, code_for(status), _java_class("InternalServerException"))


def _java_class(kind: str) -> str:
    return f"org.pytorch.serve.{_PACKAGES.get(kind, 'http')}.{kind}"
