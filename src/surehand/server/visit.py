"""One request's stay in the front, from its first byte to its answer."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from surehand.core.errors import TOO_LATE, CallerLeft, DeadlineExceeded, RequestError
from surehand.core.protocol.messages import as_request_error
from surehand.core.telemetry.request_stats import RequestStats
from surehand.server.metrics import PrometheusMetrics
from surehand.workers.admission import AdmissionController

_UNWATCHED_SECONDS = 0.05  # Watching its deadline and its caller would slow a quick request.


class Visit:
    """While it is open, the request has a deadline and a place in the queue.

    Whatever goes wrong inside comes out as a `RequestError`.
    """

    def __init__(
        self,
        stats: RequestStats,
        backlog: AdmissionController,
        meters: PrometheusMetrics,
        others: set[Visit],
    ) -> None:
        self.stats = stats
        self.deadline = stats.arrival + backlog.settings.timeout
        self.bytes = 0
        self._backlog = backlog
        self._meters = meters
        self._others = others
        self._task: Any = None
        self._is_watched = False
        self._departure: Callable[[], Awaitable[object]] | None = None
        self._leaving: asyncio.Future[None] | None = None
        self._cut_short: RequestError | None = None

    def __enter__(self) -> Visit:
        self._task = asyncio.current_task()
        self._timer = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, self._begin_watch)
        self._others.add(self)
        return self

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        task, self._task = self._task, None
        self._timer.cancel()
        if self._leaving:
            self._leaving.cancel()
        self._others.remove(self)
        self._backlog.bytes -= self.bytes
        is_cancelled = isinstance(raised, asyncio.CancelledError)
        error = None
        if raised:
            error = (self._cut_short or CallerLeft()) if is_cancelled else as_request_error(raised)
        self.stats.end(self._meters.model, error, self._meters.measure)
        if self._cut_short and hasattr(task, "uncancel"):
            task.uncancel()
        if error and error is not raised and (self._cut_short or not is_cancelled):
            raise error from None

    def expect_bytes(self, count: int) -> None:
        self._backlog.check_bytes(count, self.bytes)

    def hold_bytes(self, count: int) -> None:
        self.expect_bytes(count)
        self.bytes += count
        self._backlog.bytes += count

    def hold_answer(self, count: int) -> None:
        """It takes the place of the request, and is never refused."""
        self._departure = None  # The end of the answer would pass for one.
        if self._leaving:
            self._leaving.cancel()
        self._backlog.bytes += count - self.bytes
        self.bytes = count

    def end_with(self, departure: Callable[[], Awaitable[object]]) -> None:
        """Drop the work if this returns."""
        self._departure = departure
        if self._is_watched:
            self._leaving = asyncio.ensure_future(self._await(departure))

    def cut_short(self, error: RequestError) -> None:
        """Drop the request's remaining work, and end the visit with this error."""
        if self._task and not self._cut_short:
            self._cut_short = error
            self._task.cancel()

    def _begin_watch(self) -> None:
        self._is_watched, left = True, self.deadline - time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(max(0, left), self._expire)
        if self._departure:
            self.end_with(self._departure)

    async def _await(self, departure: Callable[[], Awaitable[object]]) -> None:
        await departure()
        self.cut_short(CallerLeft())

    def _expire(self) -> None:
        self.cut_short(DeadlineExceeded(TOO_LATE))
