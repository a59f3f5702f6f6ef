"""Sends one request's server-sent events to its caller."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from starlette.types import Message, Send

from surehand.core.errors import RequestError
from surehand.core.protocol.events import STREAM_HEADERS, EventEncoder
from surehand.server.send_queue import SendQueue
from surehand.workers.pool import WorkerPool
from surehand.workers.request import InflightRequest


def response_start(status: int, headers: Mapping[str, str]) -> Message:
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    return {"type": "http.response.start", "status": status, "headers": encoded}


class EventStream:
    def __init__(
        self, pool: WorkerPool, request: InflightRequest, encoder: EventEncoder, send: Send
    ) -> None:
        self._request = request
        self._encoder = encoder
        self._send = send
        self._has_sent_head = False
        self._queue = SendQueue(pool, request, self._write, can_pause=True)

    @property
    def has_begun(self) -> bool:
        return self._queue.has_begun

    def add(self, pieces: Sequence[tuple[int, Any]], answers: Mapping[int, Any]) -> None:
        if content := self._encoder.encode(pieces, answers):
            if pieces:
                self._request.stats.note_piece()
            self._request.streamed_error = self._encoder.first_error
            self._queue.put([content], len(content))

    async def finish(self) -> None:
        """End a stream whose items have all ended, and wait until the caller has it."""
        await self._queue.finish([self._encoder.end(None)])

    async def fail(self, error: RequestError) -> None:
        """End the stream with an error event."""
        await self._queue.fail(error, [] if self._queue.has_ended else [self._encoder.end(error)])

    def close(self) -> None:
        self._queue.close()

    async def _write(self, events: list[bytes], is_last: bool) -> None:
        if not self._has_sent_head:
            self._has_sent_head = True
            headers = {**STREAM_HEADERS, **self._request.stats.headers()}
            await self._send(response_start(200, headers))
        body = b"".join(events)
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
