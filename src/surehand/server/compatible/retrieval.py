"""What the routes for embeddings and for reranking share."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

from surehand.core.errors import InvalidInput, RequestError
from surehand.core.pieces import CountedAnswer
from surehand.core.protocol.messages import HttpResponse, dump_json, error_document, error_response
from surehand.server.compatible.request import TaskRequest

_TEI_ERROR_TYPES = {429: "Overloaded", 503: "Unhealthy"}


def tei_error_response(error: RequestError) -> HttpResponse:
    """Write an error as text-embeddings-inference does, but with surehand's status and code."""
    kind = _TEI_ERROR_TYPES.get(error.status, "Validation" if error.status < 500 else "Backend")
    body = dump_json({**error_document(error), "error_type": kind})
    return replace(error_response(error), body=body)


def read_truncation(request: TaskRequest) -> list[str]:
    """Return the fields for `check_uncut`. The ready-made handlers cut a long text's end."""
    side = request.take("truncation_direction", Literal["left", "right", "Left", "Right"])
    return [
        *length_rule(request, "truncate", request.take("truncate", bool), True),
        *length_rule(request, "truncation_direction", side and side.lower(), "right"),
    ]


def length_rule(request: TaskRequest, name: str, value: Any, usual: Any) -> list[str]:
    """Pass on a field that says what to do with a long text, or return it for `check_uncut`."""
    if request.declares(name):
        request.pass_on(name, value)
        return []
    return [] if value in (None, usual) else [name]


def check_uncut(rules: list[str], counted: list[CountedAnswer], label: str) -> None:
    """Clients send such rules by default, and they change nothing if every text fits the model."""
    for index, (_, usage) in enumerate(counted if rules else ()):
        if usage is None or usage.finish_reason == "length":
            raise InvalidInput(
                f"{label.format(index)} may be too long for the model, which then does not support "
                f'this "{rules[0]}". Leave that out, or shorten the text'
            )


def token_count(counted: list[CountedAnswer]) -> int | None:
    """Return the tokens of all the items, or None if the handler does not count them."""
    counts = [each.usage.prompt_tokens for each in counted if each.usage]
    return sum(counts) if len(counts) == len(counted) else None
