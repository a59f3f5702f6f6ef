"""Sends the pieces of a classic handler's answer to its caller, each as it is."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from starlette.types import Send

from surehand.classic.requests import WITHOUT_BODY, Piece, response_of
from surehand.core.errors import RequestError
from surehand.core.protocol.messages import HttpResponse
from surehand.server.event_stream import response_start
from surehand.server.send_queue import SendQueue
from surehand.workers.pool import WorkerPool
from surehand.workers.request import InflightRequest

WritePiece = Callable[[HttpResponse], Awaitable[None]]
_BYTES_PER_PIECE = 400  # What a piece takes in memory besides its body


class PieceStream:
    """Writes the pieces that come before a request's answer. The answer is the last piece.

    It costs nothing until the first piece, since most classic handlers never send one.
    """

    _queue: SendQueue[Piece] | None = None

    def __init__(self, pool: WorkerPool, request: InflightRequest, write: WritePiece) -> None:
        self._pool = pool
        self._request = request
        self._write = write
        request.on_pieces = self._add

    @property
    def has_begun(self) -> bool:
        return self._queue is not None

    async def finish(self) -> None:
        """Wait until the pieces have been written."""
        if self._queue:
            await self._queue.finish([])

    async def fail(self, error: RequestError) -> None:
        """Wait briefly for the pieces that came before the failure."""
        if self._queue:
            await self._queue.fail(error, [])

    def close(self) -> None:
        if self._queue:
            self._queue.close()

    def _add(self, indexed: Sequence[tuple[int, Piece]]) -> None:
        if not self._queue:
            self._request.stats.note_piece()
            # A classic handler works on its whole batch, and cannot leave one request for later.
            self._queue = SendQueue(self._pool, self._request, self._write_each, can_pause=False)
        pieces = [piece for _, piece in indexed]
        self._queue.put(pieces, sum(len(body) + _BYTES_PER_PIECE for body, _, _ in pieces))

    async def _write_each(self, pieces: list[Piece], is_last: bool) -> None:
        for piece in pieces:
            await self._write(response_of(piece))


class ChunkedResponse:
    """One HTTP chunk for each piece, under the first piece's status and headers.

    If `end` is never called, the connection closes without the empty chunk that ends a response.
    That is how the caller learns of a failure.
    """

    _status = 0

    def __init__(self, request: InflightRequest, send: Send) -> None:
        self._stats = request.stats
        self._send = send

    async def write(self, piece: HttpResponse, has_more: bool = True) -> None:
        if not self._status:
            self._status = piece.status
            await self._send(
                response_start(piece.status, {**piece.headers, **self._stats.headers()})
            )
        body = b"" if self._status in WITHOUT_BODY else piece.body
        await self._send({"type": "http.response.body", "body": body, "more_body": has_more})

    async def end(self, last: HttpResponse) -> None:
        await self.write(last, has_more=False)
