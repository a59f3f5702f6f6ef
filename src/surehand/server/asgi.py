"""Headers from ASGI, and responses to it. Starlette's objects cost as much as a quick model."""

from __future__ import annotations

from starlette.responses import Response as StarletteResponse
from starlette.types import Scope, Send

from surehand.core.protocol.messages import HttpResponse

SPELLED_NAMES = "surehand.header_names"
"""The key in a scope for the headers' names as they were sent, which ASGI does not keep."""
_PIECE_BYTES = 1 << 18


def headers_of(scope: Scope) -> dict[str, str]:
    """Of a repeated header, the first."""
    pairs = reversed(scope["headers"])
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in pairs}


def to_http(response: HttpResponse) -> StarletteResponse:
    return StarletteResponse(response.body, response.status, response.headers)


async def send_response(response: HttpResponse, send: Send) -> None:
    """In pieces, so that it waits for a slow reader."""
    body = response.body
    headers = [(name.encode(), value.encode("latin-1")) for name, value in response.headers.items()]
    if response.status != 204:
        headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    for start in range(0, len(body) or 1, _PIECE_BYTES):
        end = start + _PIECE_BYTES
        piece, has_more = body[start:end], end < len(body)
        await send({"type": "http.response.body", "body": piece, "more_body": has_more})
