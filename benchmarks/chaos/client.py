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
    status, head = await read_head(reader)
    return Response(status, await read_body(reader, head), b"\r\nconnection: close" in head)


async def read_head(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    return int(head.split(None, 2)[1]), head


async def read_body(reader: asyncio.StreamReader, head: bytes) -> Any:
    return json.loads((await reader.readexactly(int(_LENGTH.search(head)[1]))).decode())


async def read_events(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    """Yield each event of a chunked body, as its JSON or as "[DONE]"."""
    rest = b""
    while size := int(await reader.readuntil(b"\r\n"), 16):
        *events, rest = (rest + (await reader.readexactly(size + 2))[:-2]).split(b"\n\n")
        for event in events:
            data = event.decode().removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)


def is_own_answer(request: Request, reply: Any) -> bool:
    if request.route == "v1":
        reply = reply["predictions"]
    elif request.route == "v2":
        reply = reply["outputs"][0]["data"]
    return reply == [token[::-1] for token in request.tokens]
