"""OpenAI's error body, and the errors that all these routes have in common."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from surehand.core.errors import ModelFailed, RequestError, quote
from surehand.core.protocol.messages import HttpResponse, dump_json, error_response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_KEYS = ("role", "content", "tool_calls", "generated_text", "text", "chunks", "score")
_KINDS = {type(None): "None", str: "text", int: "a number", float: "a number", dict: "a dict"}


def openai_error_document(error: RequestError) -> dict[str, Any]:
    other = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _TYPES.get(error.status, other)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def openai_error_response(error: RequestError) -> HttpResponse:
    return replace(error_response(error), body=dump_json(openai_error_document(error)))


def unfit_answer(model: str, task: str, expected: str, answer: Any) -> ModelFailed:
    """The answer is not quoted, as it may hold what its handler never meant for this route."""
    return ModelFailed(
        f"the answer of model {quote(model)} does not fit {task}, which needs {expected}. "
        f"It is {_shape(answer)}. Change its handler, or POST to /predictions/{model}"
    )


def _shape(answer: Any) -> str:
    """Only the keys that the routes read are named, since any other may be content."""
    if isinstance(answer, dict):
        known = ", ".join(f'"{key}": {_kind(answer[key])}' for key in _KEYS if key in answer)
        count = f"a dict with {len(answer):,} key{'s' * (len(answer) != 1)}"
        return f"{count} ({known})" if known else count
    if isinstance(answer, list | tuple) and answer:
        return f"{_kind(answer)}, of which the first is {_kind(answer[0])}"
    return _kind(answer)


def _kind(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"a list of {len(value):,}"
    return _KINDS.get(type(value), f"of type {type(value).__name__}")
