"""A bare HTTP client. A library's costs more than the server does, and cannot pipeline."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from benchmarks.chaos.plan import Request

LOST = (OSError, EOFError)
"""What a connection raises when it is refused, closed or out of time."""

_PATIENCE_SECONDS = 120
_PATHS = {"plain": "/predictions/{}", "v1": "/v1/models/{}:predict", "v2": "/v2/models/{}/infer"}
_LENGTH = re.compile(rb"\r\ncontent-length: (\d+)")


class Response(NamedTuple):
    status: int
    reply: Any
    is_last: bool
    """Whether the server will now close the connection, as TorchServe does after an error."""


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    address = urlsplit(url)
    async with asyncio.timeout(_PATIENCE_SECONDS):
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            yield reader, writer
        finally:
            writer.transport.abort()


def encode(request: Request, model: str, padding: int = 0) -> bytes:
    tokens = request.tokens
    items = [f"ok:{token}" for token in tokens]
    items[request.culprit] = f"{request.fate}:{tokens[request.culprit]}"
    body: Any = items
    if request.route == "v2":
        tensor = {"name": "x", "shape": [request.size], "datatype": "BYTES", "data": items}
        body = {"inputs": [tensor]}
    elif request.route == "v1":
        parameters = {"fragile": True} if request.fate == "fragile" else {}
        body = {"instances": items, "parameters": parameters}
    text = json.dumps(body) + " " * padding
    return (
        f"POST {_PATHS[request.route].format(model)} HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(text)}\r\n\r\n{text}"
    ).encode()


async def read_response(reader: asyncio.StreamReader) -> Response:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    body = await reader.readexactly(int(_LENGTH.search(head)[1]))
    status = int(head.split(None, 2)[1])
    return Response(status, json.loads(body.decode()), b"\r\nconnection: close" in head)


def is_own_answer(request: Request, reply: Any) -> bool:
    if request.route == "v1":
        reply = reply["predictions"]
    elif request.route == "v2":
        reply = reply["outputs"][0]["data"]
    return reply == [token[::-1] for token in request.tokens]
