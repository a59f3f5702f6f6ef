"""OpenAI's error body, and the errors that all these routes have in common."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from surehand.core.errors import ModelFailed, RequestError, quote
from surehand.core.protocol.messages import HttpResponse, dump_json, error_response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def openai_error_document(error: RequestError) -> dict[str, Any]:
    other = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _TYPES.get(error.status, other)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def openai_error_response(error: RequestError) -> HttpResponse:
    return replace(error_response(error), body=dump_json(openai_error_document(error)))


def unfit_answer(model: str, task: str, expected: str) -> ModelFailed:
    """The answer is not quoted, as it may hold what its handler never meant for this route."""
    return ModelFailed(
        f"the answer of model {quote(model)} does not fit {task}, which needs {expected}. "
        f"Change its handler, or POST to /predictions/{model}"
    )
