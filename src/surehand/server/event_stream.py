"""Sends one request's events to its caller, and pauses its streams while the caller is behind."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from starlette.types import Send

from surehand.core.errors import CallerLeft, RequestError
from surehand.core.protocol.events import STREAM_HEADERS, EventEncoder
from surehand.workers.pool import WorkerPool
from surehand.workers.request import InflightRequest

_PAUSE_BYTES = 1 << 18
_LAST_EVENT_SECONDS = 1


class EventStream:
    """A task of its own sends the bytes, so that a slow reader never blocks a worker's results."""

    def __init__(
        self, pool: WorkerPool, request: InflightRequest, encoder: EventEncoder, send: Send
    ) -> None:
        self._pool = pool
        self._request = request
        self._encoder = encoder
        self._send = send
        self._unsent: list[bytes] = []
        self._held_bytes = 0
        self._has_ended = False
        self._changed = asyncio.Event()
        self._sender: asyncio.Future[None] | None = None

    @property
    def has_begun(self) -> bool:
        return self._sender is not None

    def add(self, pieces: Sequence[tuple[int, Any]], answers: Mapping[int, Any]) -> None:
        if content := self._encoder.encode(pieces, answers):
            if pieces:
                self._request.stats.note_piece()
            self._request.streamed_error = self._encoder.first_error
            self._hold(len(content))
            self._queue(content)

    async def finish(self) -> None:
        """End a stream whose items have all ended, and wait until the caller has it."""
        self._request.stop_watching_caller()  # ASGI also reports a disconnect at the end.
        await asyncio.shield(self._end(None))

    async def fail(self, error: RequestError) -> None:
        """End the stream with an error event. The request has closed, so this waits briefly."""
        if not isinstance(error, CallerLeft):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._end(error), _LAST_EVENT_SECONDS)

    def close(self) -> None:
        if self._sender:
            self._sender.cancel()

    def _end(self, error: RequestError | None) -> asyncio.Future[None]:
        last = b"" if self._has_ended else self._encoder.end(error)
        self._has_ended = True
        return self._queue(last)

    def _queue(self, content: bytes) -> asyncio.Future[None]:
        self._unsent.append(content)
        self._changed.set()
        self._sender = self._sender or asyncio.ensure_future(self._send_all())
        return self._sender

    def _hold(self, change: int) -> None:
        self._held_bytes += change
        self._request.hold_unsent(change)
        if self._request.is_paused != (self._held_bytes > _PAUSE_BYTES):
            self._pool.pause(self._request, not self._request.is_paused)

    async def _send_all(self) -> None:
        named = {**STREAM_HEADERS, **self._request.stats.headers()}
        headers = [(name.encode(), value.encode("latin-1")) for name, value in named.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        has_more = True
        while has_more:
            await self._changed.wait()
            self._changed.clear()
            body, self._unsent, has_more = b"".join(self._unsent), [], not self._has_ended
            await self._send({"type": "http.response.body", "body": body, "more_body": has_more})
            if not self._has_ended:
                self._hold(-len(body))
