"""The answers that TorchServe's front end makes by itself, byte for byte."""

from __future__ import annotations

import json
from typing import Any

from surehand.core import errors
from surehand.core.protocol.messages import JSON, HttpResponse, error_response

_LINE_SEPARATORS = {0x2028: "\\u2028", 0x2029: "\\u2029"}  # Gson escapes these.
_INTERNAL = "InternalServerException"


class Answered(errors.RequestError):
    """A failure that has its response already. Logs and metrics still count it as one."""

    def __init__(self, response: HttpResponse, code: str = "") -> None:
        super().__init__(response.body[:600].decode(errors="replace"))
        self.response = response
        self.status = response.status
        self.code = code or (errors.ModelFailed if self.status >= 500 else errors.InvalidInput).code


def document(value: Any, status: int = 200) -> HttpResponse:
    text = json.dumps(value, indent=2, ensure_ascii=False).translate(_LINE_SEPARATORS)
    return HttpResponse(f"{text}\n".encode(errors="replace"), status, {"content-type": JSON})


def failure(status: int, message: str, kind: str = _INTERNAL) -> HttpResponse:
    return document({"code": status, "type": kind, "message": message}, status)


def not_found(kind: str, message: str) -> Answered:
    return Answered(failure(404, message, kind), errors.NotFound.code)


def no_route() -> Answered:
    message = "Requested resource is not found, please refer to API document."
    return not_found("ResourceNotFoundException", message)


def read_only() -> HttpResponse:
    message = "Requested method is not allowed, please refer to API document."
    return failure(405, message, "MethodNotAllowedException")


def no_model(name: str) -> Answered:
    return not_found("ModelNotFoundException", f"Model not found: {name}")


def no_version(name: str, version: str) -> Answered:
    message = f"Model version: {version} does not exist for model: {name}"
    return not_found("ModelVersionNotFoundException", message)


def refusal(error: errors.RequestError) -> HttpResponse:
    """What TorchServe's clients expect where surehand's would get this error."""
    if isinstance(error, Answered):
        return error.response
    if isinstance(error, errors.TooLarge):
        return HttpResponse(b"", 413, {})
    if isinstance(error, (errors.QueueFull, errors.NotReady)):
        busy = failure(503, str(error), "ServiceUnavailableException")
        return busy.with_headers(error_response(error).headers)
    if isinstance(error, (errors.WorkerDied, errors.DeadlineExceeded)):
        return failure(500, "Worker died.")
    if isinstance(error, errors.OutOfMemory):
        return failure(507, "Out of resources")
    if isinstance(error, errors.ModelFailed):
        is_cuda = "CUDA" in str(error)
        return failure(507, "Out of resources") if is_cuda else failure(503, "Prediction failed")
    kind = "BadRequestException" if error.status == 400 else _INTERNAL
    return failure(error.status, str(error), kind)
