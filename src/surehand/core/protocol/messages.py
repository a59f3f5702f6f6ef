"""The request and response types that all servers share, their limits, and JSON output."""

from __future__ import annotations

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Callable, Generic, Protocol, TypeVar

from surehand.core.errors import InvalidInput, ModelFailed, RequestError, TooLarge, quote, shorten
from surehand.core.logs import logger
from surehand.core.protocol.vectors import dump_vector, is_vector
from surehand.core.response import Response
from surehand.core.settings import Settings

JSON = "application/json"
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}
_GRPC_STATUSES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    405: "UNIMPLEMENTED",
    408: "DEADLINE_EXCEEDED",
    409: "ABORTED",
    410: "NOT_FOUND",
    413: "RESOURCE_EXHAUSTED",
    415: "INVALID_ARGUMENT",
    416: "OUT_OF_RANGE",
    422: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    451: "PERMISSION_DENIED",
    499: "CANCELLED",
    501: "UNIMPLEMENTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
    507: "RESOURCE_EXHAUSTED",
}
_Reply = TypeVar("_Reply")

MAX_COUNTS = {"inputs": 10_000, "outputs": 10_000, "parameters": 1000}


# These are not frozen, since that takes three times as long to make, and every request would pay.
@dataclass
class Part:
    """A body, or one field of a form. A field that is not a file has no content type."""

    content: bytes
    content_type: str = ""


@dataclass
class HttpResponse:
    body: bytes
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=lambda: {"content-type": JSON})

    def with_headers(self, more: Mapping[str, str]) -> HttpResponse:
        return HttpResponse(self.body, self.status, {**self.headers, **more})


class EventWriter(Protocol):
    """Turns what happens to one request's items into the bytes of a streamed response.

    The status goes out with the first bytes. A failure before then is an ordinary error response.
    """

    def piece(self, index: int, piece: Any) -> bytes: ...

    def item_ended(self, index: int, answer: Any) -> bytes:
        """`answer` is the item's answer, or the `RequestError` that ended it.

        A `StreamHandler`'s answer is None here, as it would only repeat the pieces.
        """

    def end(self, error: RequestError | None) -> bytes:
        """`error` is a failure of the whole request, such as its deadline."""


@dataclass
class DecodedRequest(Generic[_Reply]):
    """A decoded request, and the way to reply to it."""

    items: list[Any]
    parameters: dict[str, Any]
    item_label: str
    reply: Callable[[list[Any]], _Reply]
    fails_items: bool = False
    """Whether items fail one by one. A failed one's answer is then a `RequestError`."""
    is_sole: bool = False
    """Whether there is one item outside any list, so that a `Response` to it is sent as it is."""
    events: EventWriter | None = None
    """If this is set, the response is a stream that it writes, and `reply` is not called."""
    wants_usage: bool = False
    """Whether each answer comes as a `CountedAnswer`."""
    has_pieces: bool = False
    """Whether an HTTP caller gets a classic handler's pieces as they come, rather than joined."""


def sole_response(answer: Any) -> HttpResponse:
    """Reply with one answer and nothing around it, so that a `Response` is sent as it is."""
    if isinstance(answer, Response):
        headers = {"content-type": answer.content_type, **answer.headers}
        return HttpResponse(answer.content, answer.status, headers)
    return HttpResponse(dump_json(answer))


def as_request_error(error: BaseException) -> RequestError:
    """Return a `RequestError` as it is. Log any other in full, and return a generic one."""
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed inside surehand.", exc_info=error)
    return RequestError("surehand failed on this request. The server's log has the traceback")


def error_document(error: RequestError) -> dict[str, str]:
    return {"error": str(error), "code": error.code}


def error_response(error: RequestError) -> HttpResponse:
    headers = {"content-type": JSON, **_ERROR_HEADERS.get(error.status, {})}
    return HttpResponse(dump_json(error_document(error)), error.status, headers)


def grpc_status(error: RequestError) -> tuple[str, str]:
    """Return the gRPC status name and details. The details are short, as clients allow 8 KB."""
    details = json.dumps({"error": shorten(str(error), 600), "code": error.code})
    other = "FAILED_PRECONDITION" if error.status < 500 else "INTERNAL"
    return _GRPC_STATUSES.get(error.status, other), details


def dump_json(value: Any) -> bytes:
    """Write strict JSON. NaN and infinity become null, and bytes become `{"b64": ...}`."""
    if is_vector(value) and (written := dump_vector(value)):
        return written
    try:
        text = _ENCODER.encode(value)
    except ValueError:
        try:
            text = _ENCODER.encode(_finite(value))
        except ValueError as error:  # An integer has thousands of digits.
            raise ModelFailed(f"an answer cannot be written as JSON: {error}") from None
    # A lone surrogate has no UTF-8 form; its backslash escape is valid JSON.
    return text.encode(errors="backslashreplace")


def _convert(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, Response):
        return {**_convert(value.content), "content_type": value.content_type}
    return value.tolist()


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list):
        return [_finite(each) for each in value]
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    return _finite(value.tolist()) if hasattr(value, "tolist") else value


_ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_convert
)


def check_count(key: str, count: int) -> None:
    if count > MAX_COUNTS[key]:
        raise TooLarge(f"the request has more than {MAX_COUNTS[key]:,} {key}. Send fewer")


def merge_parameters(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    check_count("parameters", len(first) + len(second))
    for name in second:
        if name in first:
            raise InvalidInput(f"the parameter {quote(name)} is given twice. Leave one out")
    return {**first, **second}


def check_item_count(count: int, settings: Settings) -> None:
    if count > settings.max_items:
        raise TooLarge(
            f"the request has too many items: max_items is {settings.max_items:,}. "
            "Split it, or raise the setting"
        )


def check_body_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise TooLarge(
            f"the body is over max_body_bytes, which is {settings.max_body_bytes:,}. "
            "Split the request, or raise the setting"
        )
