"""Unloading models that are not in use, so that a store can be larger than memory."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from surehand.core.logs import logger
from surehand.workers.pool import WorkerPool

_POLL_SECONDS = 0.02
_IDLE_POLL_SECONDS = 0.5
_PATIENCE_SECONDS = 5  # After this long with no idle model, a busy one has to make room.


class Unloader:
    """Applies each model's `idle_timeout`, and the limit on how many are loaded at once."""

    def __init__(self, pools: Callable[[], Iterable[WorkerPool]], limit: int | None) -> None:
        self._pools = pools
        self._limit = limit
        self._waiting: dict[WorkerPool, None] = {}  # An ordered set
        self._starting: asyncio.Task[None] | None = None

    @property
    def has_room(self) -> bool:
        return not self._limit or sum(pool.has_processes for pool in self._pools()) < self._limit

    def request_start(self, pool: WorkerPool) -> None:
        """Start a pool now if there is room for it, or else in its turn."""
        # A model that another calls may exceed the limit. Its caller cannot be unloaded until the
        # call ends, so waiting for room could deadlock.
        if pool.is_called or (self.has_room and not self._waiting):
            pool.start()
            return
        self._waiting[pool] = None
        if not self._starting or self._starting.done():
            self._starting = asyncio.ensure_future(self._start_in_turn())

    async def unload_idle_for_ever(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_POLL_SECONDS)
            for pool in self._pools():
                seconds = pool.settings.idle_timeout or math.inf
                is_idle = pool.is_loaded and pool.is_idle and not pool.is_starting
                if is_idle and time.monotonic() - pool.last_used > seconds:
                    logger.info("Unloading %s, which has been idle for %g s.", pool.label, seconds)
                    pool.unload()

    async def _start_in_turn(self) -> None:
        while self._waiting:
            pool, since = next(iter(self._waiting)), time.monotonic()
            while not (pool.is_loaded or self.has_room) and pool in self._pools():
                self._make_room(may_be_busy=time.monotonic() - since > _PATIENCE_SECONDS)
                await asyncio.sleep(_POLL_SECONDS)
            del self._waiting[pool]
            pool.start()

    def _make_room(self, *, may_be_busy: bool) -> None:
        loaded = [pool for pool in self._pools() if pool.is_loaded]
        if len(loaded) < (self._limit or 0):  # One is being unloaded already.
            return
        # A busy model that is still loading stays, or it might never answer its callers.
        choices = [pool for pool in loaded if pool.is_idle or (may_be_busy and pool.workers)]
        if choices:
            pool = min(choices, key=lambda each: (not each.is_idle, each.last_used))
            logger.info("Unloading %s, to keep to --max-loaded-models.", pool.label)
            pool.unload()
