"""The responses that TorchServe's own front end writes, reproduced byte for byte."""

from __future__ import annotations

import json
import re
from typing import Any

from surehand.core import errors
from surehand.core.protocol.messages import JSON, HttpResponse, error_response

_LINE_SEPARATORS = {0x2028: "\\u2028", 0x2029: "\\u2029"}  # Gson escapes these.
_INTERNAL = "InternalServerException"
_FAILURE = re.compile(rb'{\n  "code": \d+,\n  "type": "\w+",\n  "message": ".*"\n}\n')


class TorchServeError(errors.RequestError):
    """A failure that carries its response, as TorchServe would have written it."""

    def __init__(self, response: HttpResponse, code: str = "") -> None:
        super().__init__(response.body[:600].decode(errors="replace"))
        self.response = response
        self.status = response.status
        self.code = code or (errors.ModelFailed if self.status >= 500 else errors.InvalidInput).code


def json_response(value: Any, status: int = 200) -> HttpResponse:
    text = json.dumps(value, indent=2, ensure_ascii=False).translate(_LINE_SEPARATORS)
    return HttpResponse(f"{text}\n".encode(errors="replace"), status, {"content-type": JSON})


def failure(status: int, message: str, kind: str = _INTERNAL) -> HttpResponse:
    return json_response({"code": status, "type": kind, "message": message}, status)


def is_handlers_answer(error: errors.RequestError) -> bool:
    """Whether the handler returned an answer and set an error status on it, instead of failing."""
    return isinstance(error, TorchServeError) and not _FAILURE.fullmatch(error.response.body)


def _not_found(kind: str, message: str) -> TorchServeError:
    return TorchServeError(failure(404, message, kind), errors.NotFound.code)


def no_route() -> TorchServeError:
    message = "Requested resource is not found, please refer to API document."
    return _not_found("ResourceNotFoundException", message)


def read_only() -> HttpResponse:
    message = "Requested method is not allowed, please refer to API document."
    return failure(405, message, "MethodNotAllowedException")


def no_model(name: str) -> TorchServeError:
    return _not_found("ModelNotFoundException", f"Model not found: {name}")


def no_version(name: str, version: str) -> TorchServeError:
    message = f"Model version: {version} does not exist for model: {name}"
    return _not_found("ModelVersionNotFoundException", message)


def torchserve_error_response(error: errors.RequestError) -> HttpResponse:
    """Translate one of surehand's errors into the response that TorchServe's clients expect."""
    if isinstance(error, TorchServeError):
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
        is_cuda = "CUDA" in str(error)  # TorchServe's worker chooses the status by this word too.
        return failure(507, "Out of resources") if is_cuda else failure(503, "Prediction failed")
    kind = "BadRequestException" if error.status == 400 else _INTERNAL
    return failure(error.status, str(error), kind)
