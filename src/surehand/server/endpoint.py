"""Taking an inference request through a worker pool: read, decode, submit and reply.

This works on ASGI's own messages, since Starlette's objects cost as much as a quick model does.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from surehand.core.errors import CallerLeft, RequestError
from surehand.core.protocol.bodies import inflate
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.events import EventEncoder
from surehand.core.protocol.headers import join_headers
from surehand.core.protocol.long_json import LONG
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, check_body_size
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.telemetry import RequestStats
from surehand.server.auth import drop_redacted
from surehand.server.dialects import Dialect, ReceivedRequest
from surehand.server.event_stream import EventStream, response_start
from surehand.server.piece_stream import ChunkedResponse, PieceStream, WritePiece
from surehand.server.torchserve_metrics import ModelTotals
from surehand.workers.pool import WorkerPool
from surehand.workers.request import InflightRequest

# A body counts against the queue only once it is inflated, so only one is inflated at a time.
_INFLATER = ThreadPoolExecutor(1, "inflate")
_SEND_BYTES = 1 << 18
_MAX_FATAL_ITEMS = 3  # Each one costs a reload, for which every other caller waits.
_Result = TypeVar("_Result")


async def infer(
    pool: WorkerPool,
    request: InflightRequest,
    decode: Callable[[ModelMetadata], DecodedRequest[_Result]],
) -> _Result:
    """Decode a request, submit its items, and encode the answers. gRPC comes this way too."""
    return await _reply(pool, request, await _decode(pool, request, decode))


async def infer_in_pieces(
    pool: WorkerPool,
    request: InflightRequest,
    decode: Callable[[ModelMetadata], DecodedRequest[_Result]],
    write: WritePiece,
) -> _Result:
    """Like `infer`, but first write each piece that a classic handler sends before its answer."""
    stream = PieceStream(pool, request, write)
    try:
        last = await infer(pool, request, decode)
        await stream.finish()
        return last
    except RequestError as error:
        await stream.fail(error)
        raise
    finally:
        stream.close()


async def _decode(
    pool: WorkerPool, request: InflightRequest, decode: Callable[[ModelMetadata], _Result]
) -> _Result:
    info = pool.info or await pool.model_info()
    model = ModelMetadata(pool.name, info.settings, info.interface)
    # Work on many bytes goes to a thread, so that the server still answers its probes.
    return await asyncio.to_thread(decode, model) if request.bytes >= LONG else decode(model)


async def _reply(
    pool: WorkerPool, request: InflightRequest, decoded: DecodedRequest[_Result]
) -> _Result:
    answers = await _submit(pool, request, decoded)
    is_long = request.answer_bytes >= LONG
    return await asyncio.to_thread(decoded.reply, answers) if is_long else decoded.reply(answers)


def _submit(
    pool: WorkerPool, request: InflightRequest, decoded: DecodedRequest[Any]
) -> Awaitable[list[Any]]:
    request.max_fatal_items, request.wants_usage = _MAX_FATAL_ITEMS, decoded.wants_usage
    return pool.submit(
        decoded.items,
        decoded.parameters,
        item_label=decoded.item_label,
        request=request,
        fails_items=decoded.fails_items or bool(request.on_events),
    )


@dataclass(slots=True)
class InferenceEndpoint:
    """The ASGI application for one inference route of one model."""

    pool: WorkerPool
    dialect: Dialect
    wire_format: WireFormat
    explains: bool | None = None
    arrival: float | None = None
    """When the request came, if its body had to be read to find the model."""
    totals: ModelTotals | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = headers_of(scope)
        stats = RequestStats.begin(self.dialect.request_id(headers), _for_handler(headers, scope))
        stats.arrival = self.arrival or stats.arrival
        stream: EventStream | PieceStream | None = None
        is_sending, failure = False, None
        try:
            with self.pool.open_request(stats) as request:
                decoded = await self._read(scope, headers, receive, request)
                if decoded.events:
                    encoder = EventEncoder(decoded.events, decoded.fails_items)
                    stream = EventStream(self.pool, request, encoder, send)
                    request.on_events = stream.add
                    await _submit(self.pool, request, decoded)
                    await stream.finish()
                    return
                if decoded.has_pieces:
                    chunks = ChunkedResponse(request, send)
                    stream = PieceStream(self.pool, request, chunks.write)
                response = await _reply(self.pool, request, decoded)
                del decoded  # A slow reader should hold only its response in memory.
                if stream and stream.has_begun:
                    request.hold_unsent(len(response.body))
                    await stream.finish()
                    await chunks.end(response)
                    return
                # The request stays open while it is sent, so that a response which nobody reads
                # counts against the queue and is dropped at the deadline.
                request.hold_response(len(response.body))
                is_sending = True
                await send_response(response, send, stats.headers())
        except RequestError as error:
            failure = error
            if stream and stream.has_begun:
                await stream.fail(error)
            elif not is_sending:
                response = self.dialect.error_response(error)
                await send_response(response, send, stats.headers())
        finally:
            if stream:
                stream.close()
            if self.totals:
                self.totals.add_answer(stats, failure)

    async def _read(
        self, scope: Scope, headers: dict[str, str], receive: Receive, request: InflightRequest
    ) -> DecodedRequest[HttpResponse]:
        pool = self.pool
        check_body_size(int(headers.get("content-length", 0)), pool.settings)
        pool.check_capacity()
        body = await read_body(pool, request, headers, receive, self.dialect.inflates_bodies)
        request.abort_on_disconnect(receive)  # After the body, a disconnect is the only message.
        received = ReceivedRequest(
            request.stats.id, self.wire_format, self.explains, scope, headers, body
        )
        return await _decode(pool, request, partial(self.dialect.decode_http, received))


async def read_body(
    pool: WorkerPool,
    request: InflightRequest,
    headers: dict[str, str],
    receive: Receive,
    inflates: bool,
) -> bytes:
    """Read a body within the pool's limits. Inflating it removes its Content-Encoding header."""
    request.check_bytes(int(headers.get("content-length", 0)))
    pieces, has_more = [], True
    while has_more:
        message = await receive()
        if message["type"] != "http.request":
            raise CallerLeft
        piece, has_more = message.get("body", b""), message.get("more_body", False)
        check_body_size(request.bytes + len(piece), pool.settings)
        request.hold_bytes(len(piece))
        pieces.append(piece)
    body = b"".join(pieces)
    pieces.clear()
    if inflates and (encoding := headers.pop("content-encoding", "")):
        loop = asyncio.get_running_loop()
        body = await loop.run_in_executor(_INFLATER, inflate, body, encoding, pool.settings)
        request.hold_bytes(len(body) - request.bytes)
    return body


def headers_of(scope: Scope) -> dict[str, str]:
    """The names are in lower case. Of a repeated header, the first is kept."""
    pairs = reversed(scope["headers"])
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in pairs}


def _for_handler(headers: dict[str, str], scope: Scope) -> dict[str, str]:
    if len(headers) == len(scope["headers"]):  # No header is repeated, so there is nothing to join.
        return drop_redacted(headers.copy())
    pairs = ((name.decode("latin-1"), text.decode("latin-1")) for name, text in scope["headers"])
    return drop_redacted(join_headers(pairs))


async def send_response(response: HttpResponse, send: Send, more_headers: dict[str, str]) -> None:
    """The body goes out in pieces, so that a slow reader does not make uvicorn buffer all of it."""
    body = response.body
    head = response_start(response.status, {**response.headers, **more_headers})
    if response.status not in (204, 304):
        head["headers"].append((b"content-length", b"%d" % len(body)))
    await send(head)
    start = 0
    while len(body) - start > _SEND_BYTES:
        piece, start = body[start : start + _SEND_BYTES], start + _SEND_BYTES
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body", "body": body[start:], "more_body": False})
