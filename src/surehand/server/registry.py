"""The models that one server has, and putting a new version in the place of an old one."""

from __future__ import annotations

import asyncio
import shutil
import time
from collections.abc import Coroutine
from typing import Any

from surehand.classic.spec import spec_for
from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import NotFound, nearest, quote
from surehand.repository.sources import ModelSource
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool

_MOST_NAMED = 10


class ModelRegistry:
    def __init__(self) -> None:
        self.pools: dict[str, WorkerPool] = {}
        """The version of each model that new requests go to, by its source's key."""
        self._sources: dict[WorkerPool, ModelSource] = {}
        """Those, and the versions that are loading or finishing their last requests."""
        self._chores: set[asyncio.Task[None]] = set()
        self.has_classic = False
        self._born = time.monotonic()

    @property
    def ready(self) -> bool:
        """At the start, each model gets its chunk_timeout to load. Then any one is enough."""
        pools, age = self.pools.values(), time.monotonic() - self._born
        awaited = (pool.is_starting and age < pool.settings.chunk_timeout for pool in pools)
        return not any(awaited) and any(pool.ready for pool in pools)

    @property
    def alive(self) -> bool:
        """False only if a model that once loaded no longer does, and a restart harms no other."""
        pools = self.pools.values()
        return any(pool.ready for pool in pools) or not any(pool.is_broken for pool in pools)

    @property
    def names(self) -> list[str]:
        return [key for key, pool in self.pools.items() if key == self.source(pool).name]

    @property
    def is_all_classic(self) -> bool:
        """Then its clients know only TorchServe's errors."""
        return all(self.source(pool).classic for pool in self.pools.values())

    def source(self, pool: WorkerPool) -> ModelSource:
        return self._sources[pool]

    def versions(self, name: str) -> list[WorkerPool]:
        return [pool for pool in self.pools.values() if self._sources[pool].name == name]

    def find(self, name: str, version: str | None = None) -> WorkerPool | None:
        if version is None:
            return None if "/" in name else self.pools.get(name)
        return next((p for p in self.versions(name) if self.source(p).version == version), None)

    def pool(self, name: str, version: str | None = None) -> WorkerPool:
        if pool := self.find(name, version):
            return pool
        raise self.no_such(
            f"version {quote(version)} of " * bool(version) + f"model {quote(name)}", name
        )

    def no_such(self, what: str, meant: str = "") -> NotFound:
        names = sorted(self.names)[:_MOST_NAMED]
        listed = ", ".join(map(quote, names)) + ", ..." * (len(self.names) > _MOST_NAMED)
        example = nearest(meant, self.names) or (names[0] if len(names) == 1 else "NAME")
        return NotFound(f"no {what}. This server has {listed}: POST to /predictions/{example}")

    def add(self, source: ModelSource) -> None:
        """It answers 503 until it has loaded, and keeps trying if it cannot."""
        self._put_in_service(self._start(source))

    async def swap_in(self, source: ModelSource) -> None:
        """Load beside what serves under that name, if anything, and take over only once warm."""
        pool = self._start(source)
        try:
            await pool.loaded()
        except BaseException:
            self._later(self._retire(pool))
            raise
        self._put_in_service(pool)

    def abandon(self) -> None:
        """Fail every open request."""
        for pool in self._sources:
            pool.abandon()

    async def stop(self) -> None:
        await asyncio.gather(*(pool.stop() for pool in self._sources))

    def _start(self, source: ModelSource) -> WorkerPool:
        spec = ModelSpec(source.handler, source.model_dir, source.config)
        folder = source.handler.path.parent
        if source.classic:
            spec, folder = (
                spec_for(source.name, source.classic, source.root, source.config),
                source.root,
            )
        launch = in_processes(spec, folder, source.unpack)
        pool = WorkerPool(source.key, launch, spec.config.settings, hold_early=False)
        self._sources[pool] = source
        self.has_classic = self.has_classic or bool(source.classic)
        pool.start()
        return pool

    def _put_in_service(self, pool: WorkerPool) -> None:
        if pool.name in self.pools:
            self._later(self._retire(self.pools[pool.name]))
        self.pools[pool.name] = pool
        pool.show_gauges()

    async def _retire(self, pool: WorkerPool) -> None:
        await pool.drained()
        await pool.stop()
        await asyncio.to_thread(shutil.rmtree, self._sources.pop(pool).scratch, ignore_errors=True)

    def _later(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)
