"""What waits to be sent of one streamed response, on any transport."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from surehand.core.errors import CallerLeft, RequestError, SlowReader
from surehand.workers.pool import WorkerPool
from surehand.workers.request import InflightRequest

_BEHIND_BYTES = 1 << 18
_LAST_WRITE_SECONDS = 1
_Part = TypeVar("_Part")


class SendQueue(Generic[_Part]):
    """A task of its own writes the parts, so that a slow reader never blocks a worker's results."""

    def __init__(
        self,
        pool: WorkerPool,
        request: InflightRequest,
        write: Callable[[list[_Part], bool], Awaitable[None]],
        can_pause: bool,
    ) -> None:
        """`write` gets the parts that have gathered, and whether they are the last.

        While the reader is behind, the request's streams pause. If they cannot, its parts pile up
        until the model's requests hold half of `max_queue_bytes`, and then `put` raises.
        """
        self.has_ended = False
        self._pool = pool
        self._request = request
        self._write = write
        self._can_pause = can_pause
        self._unsent: list[_Part] = []
        self._held_bytes = 0
        self._changed = asyncio.Event()
        self._writer: asyncio.Future[None] | None = None

    @property
    def has_begun(self) -> bool:
        return self._writer is not None

    def put(self, parts: list[_Part], size: int) -> None:
        is_short_of_room = self._pool.admission.bytes > self._pool.settings.max_queue_bytes / 2
        if is_short_of_room and self._held_bytes > _BEHIND_BYTES and not self._can_pause:
            raise SlowReader(
                "the stream was not being read, and other requests needed the memory. "
                "Read it faster, or raise max_queue_bytes"
            )
        self._hold(size)
        self._queue(parts)

    async def finish(self, last: list[_Part]) -> None:
        """Wait until the caller has everything."""
        self._request.stop_watching_caller()  # ASGI also reports a disconnect at the end.
        await asyncio.shield(self._end(last))

    async def fail(self, error: RequestError, last: list[_Part]) -> None:
        """Like `finish`, but wait only briefly, as the request's deadline no longer applies."""
        if not isinstance(error, CallerLeft):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._end(last), _LAST_WRITE_SECONDS)

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()

    def _end(self, last: list[_Part]) -> asyncio.Future[None]:
        had_ended, self.has_ended = self.has_ended, True
        return self._queue([] if had_ended else last)

    def _queue(self, parts: list[_Part]) -> asyncio.Future[None]:
        self._unsent += parts
        self._changed.set()
        self._writer = self._writer or asyncio.ensure_future(self._write_all())
        return self._writer

    def _hold(self, change: int) -> None:
        self._held_bytes += change
        self._request.hold_unsent(change)
        if self._can_pause and self._request.is_paused != (self._held_bytes > _BEHIND_BYTES):
            self._pool.pause(self._request, not self._request.is_paused)

    async def _write_all(self) -> None:
        is_last = False
        while not is_last:
            await self._changed.wait()
            self._changed.clear()
            parts, size, is_last = self._unsent, self._held_bytes, self.has_ended
            self._unsent = []
            await self._write(parts, is_last)
            if not self.has_ended:
                self._hold(-size)
