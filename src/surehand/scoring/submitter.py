"""Sending items to a worker pool, where they may wait for any time as long as it makes progress."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from surehand.core.errors import DeadlineExceeded, RequestError, SetupError
from surehand.core.settings import MAX_TIMEOUT_SECONDS
from surehand.core.telemetry import Measure, Metric, RequestStats
from surehand.workers.pool import PoolMetrics, WorkerPool

# The run bounds its own queue.
NO_LIMITS = {"timeout": MAX_TIMEOUT_SECONDS, "max_items": 2**30, "max_queue": 2**30}
_LABEL = "item"


class Activity(PoolMetrics):
    """Notes when the pool last did anything."""

    def __init__(self) -> None:
        self.last_at = time.monotonic()

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        self.last_at = time.monotonic()


class _UnloggedStats(RequestStats):
    """A server logs each request that waits long. Here all of them do, by design."""

    def end(self, model: str, error: RequestError | None, measure: Measure, **more: str) -> None:
        if not error:  # Giving up on a request is no sign of progress.
            measure(Metric.REQUESTS_TOTAL, 1, "ok")


class Submitter:
    def __init__(self, pool: WorkerPool, activity: Activity, timeout: float) -> None:
        """`timeout` limits how long the pool may do nothing, as when an async hook hangs."""
        self.pool, self._activity, self._timeout = pool, activity, timeout
        # An item's deadline starts only once it can run, and not while it waits behind hung ones.
        # The last of the worker's concurrent calls is left for an urgent item.
        self._concurrency = asyncio.Semaphore(max(1, pool.settings.max_concurrency - 1))

    async def submit(
        self, items: Sequence[Any], parameters: Mapping[str, Any], is_urgent: bool = False
    ) -> list[Any]:
        """Return each item's answer or `RequestError`. Raise `SetupError` if the pool has failed.

        If the pool stalls, each item runs again under a deadline, which shows the ones that hang.
        """
        request = asyncio.ensure_future(self.request(items, parameters))
        self._activity.last_at = time.monotonic()
        try:
            while (left := self._activity.last_at + self._patience() - time.monotonic()) > 0:
                if (await asyncio.wait([request], timeout=left))[0]:
                    return request.result()
            request.cancel()
            run = self._by_deadline if is_urgent else self._in_turn
            alone = [run(item, parameters) for item in items]
            return list(map(_unless_raised, await asyncio.gather(*alone, return_exceptions=True)))
        except RequestError as error:
            raise stopped(f"The run has stopped: {error}") from None
        finally:
            if not request.cancel() and not request.cancelled():
                request.exception()  # Otherwise asyncio logs an error that nobody awaited.

    async def request(
        self, items: Sequence[Any], parameters: Mapping[str, Any], deadline: float | None = None
    ) -> list[Any]:
        with self.pool.open_request(_UnloggedStats(), deadline) as request:
            self.pool.check_capacity()
            return await self.pool.submit(
                items, parameters, item_label=_LABEL, request=request, fails_items=True
            )

    def _patience(self) -> float:
        """A chunk, or the load of a new worker, may rightly take longer than `timeout`."""
        limit = max(self._timeout, self.pool.settings.chunk_timeout + 1)
        return limit if self.pool.ready else self.pool.reload_timeout(limit) or limit

    async def _in_turn(self, item: Any, parameters: Mapping[str, Any]) -> list[Any]:
        async with self._concurrency:
            return await self._by_deadline(item, parameters)

    async def _by_deadline(self, item: Any, parameters: Mapping[str, Any]) -> list[Any]:
        if not self.pool.ready:
            raise stopped("The model has not loaded again within timeout")
        try:
            return await self.request([item], parameters, time.monotonic() + self._patience())
        except DeadlineExceeded:
            if not self.pool.ready:
                raise
            return [DeadlineExceeded("the handler did not answer this row within timeout")]


def stopped(cause: str) -> SetupError:
    return SetupError(f"{cause.rstrip('.')}. When that is mended, run the same command to resume.")


def text_of(error: RequestError) -> str:
    return str(error).removeprefix(f"{_LABEL}: ").replace("The server's log", "The log")


def _unless_raised(outcome: list[Any] | BaseException) -> Any:
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome[0]
