"""What the routes for embeddings and for reranking share."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from surehand.core.errors import RequestError
from surehand.core.pieces import CountedAnswer
from surehand.core.protocol.messages import HttpResponse, dump_json, error_document, error_response
from surehand.server.compatible.request import TaskRequest

_TEI_ERROR_TYPES = {429: "Overloaded", 503: "Unhealthy"}


def tei_error_response(error: RequestError) -> HttpResponse:
    """Write an error as text-embeddings-inference does, but with surehand's status and code."""
    kind = _TEI_ERROR_TYPES.get(error.status, "Validation" if error.status < 500 else "Backend")
    body = dump_json({**error_document(error), "error_type": kind})
    return replace(error_response(error), body=body)


def pass_on_truncation(request: TaskRequest) -> None:
    """The neutral values are what the ready-made handlers do, which is to cut a long text's end."""
    request.pass_on("truncate", request.take("truncate", bool), neutral=[True])
    side = request.take("truncation_direction", Literal["left", "right", "Left", "Right"])
    request.pass_on("truncation_direction", side and side.lower(), neutral=["right"])


def token_count(counted: list[CountedAnswer]) -> int | None:
    """Return the tokens of all the items, or None if the handler does not count them."""
    counts = [each.usage.prompt_tokens for each in counted if each.usage]
    return sum(counts) if len(counts) == len(counted) else None
