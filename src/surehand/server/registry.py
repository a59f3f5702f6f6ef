"""The models that one server is running, and replacing a model with a new version."""

from __future__ import annotations

import asyncio
import shutil
import threading
import time
from collections.abc import Coroutine
from dataclasses import dataclass, replace

from surehand.core.devices.selection import rotates
from surehand.core.errors import (
    CallFailed,
    RequestError,
    SetupError,
    UnknownModel,
    suggest,
)
from surehand.repository.sources import ModelSource
from surehand.server.dialects import Dialect, NativeDialect, spec_and_dialect
from surehand.server.metrics import PrometheusMetrics, export_gauges
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool


class _ModelFiles:
    """A version's private folder. A thread may still be unpacking into it when it is removed."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._unpacking = threading.Lock()
        self.cancelled = threading.Event()

    def unpack(self) -> None:
        with self._unpacking:
            self._source.unpack(self.cancelled)

    def remove(self) -> None:
        self.cancelled.set()
        with self._unpacking:
            shutil.rmtree(self._source.scratch, ignore_errors=True)


@dataclass(frozen=True, eq=False)
class ServedModel:
    """One version of one model."""

    source: ModelSource
    pool: WorkerPool
    dialect: Dialect
    files: _ModelFiles


class ModelRegistry:
    def __init__(self) -> None:
        self.models: dict[str, ServedModel] = {}
        """Those that new requests go to, by `ModelSource.key`."""
        self.dialects: set[type[Dialect]] = set()
        """Those that the models have. A route of any other dialect is not served."""
        self._running: set[ServedModel] = set()
        """The served models, and those that are loading or finishing their last requests."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._first_gpus: dict[str, int] = {}
        self._next_gpu = 0
        self._started_at = time.monotonic()

    @property
    def ready(self) -> bool:
        """At the start, each model gets its `chunk_timeout` to load. After that, one is enough."""
        pools, age = self.pools, time.monotonic() - self._started_at
        is_waiting = any(pool.is_starting and age < pool.settings.chunk_timeout for pool in pools)
        return not is_waiting and any(pool.ready for pool in pools)

    @property
    def alive(self) -> bool:
        """False if a model that once loaded now cannot, and a restart would harm no other."""
        pools = self.pools
        return any(pool.ready for pool in pools) or not any(pool.is_broken for pool in pools)

    @property
    def pools(self) -> list[WorkerPool]:
        return [model.pool for model in self.models.values()]

    @property
    def names(self) -> list[str]:
        return [key for key, model in self.models.items() if key == model.source.name]

    @property
    def default_dialect(self) -> type[Dialect]:
        """It answers a request that names no known model: the one that all share, or the native."""
        return next(iter(self.dialects)) if len(self.dialects) == 1 else NativeDialect

    def versions(self, name: str) -> list[ServedModel]:
        return [model for model in self.models.values() if model.source.name == name]

    def find(self, name: str, version: str | None = None) -> ServedModel | None:
        if version is None:
            return None if "/" in name else self.models.get(name)
        return next((each for each in self.versions(name) if each.source.version == version), None)

    def get(self, name: str, version: str | None, dialect: type[Dialect]) -> ServedModel:
        """Like `find`, but a missing model raises that dialect's 404."""
        if model := self.find(name, version):
            return model
        raise dialect.no_model(name, version, self.names)

    def v2_version(self, name: str, version: str | None) -> str | None:
        """Triton's clients number versions 1, 2 and so on, where an archive has 1.0 and 2.0."""
        if version and not self.find(name, version) and self.find(name, f"{version}.0"):
            return f"{version}.0"
        return version

    def no_route(self, route: str) -> RequestError:
        return self.default_dialect.no_route(route, self.names)

    def add(self, source: ModelSource) -> None:
        """Serve a model at once. It answers 503 until it has loaded, and retries a failed load."""
        self._publish(self._start(source))

    async def swap_in(self, source: ModelSource) -> None:
        """Load a model beside any that has its name, and replace that one only after warm-up."""
        model, old = self._start(source), self.models.get(source.key)
        limit = old.pool.reload_timeout(model.pool.settings.timeout) if old else None
        try:
            await _wait_for_load(model.pool, limit)
        except BaseException:
            self._in_background(self._unload(model))
            raise
        self._publish(model)

    def abort_requests(self) -> None:
        for model in self._running:
            model.pool.abort_requests()

    async def stop(self) -> None:
        for model in self._running:
            model.files.cancelled.set()
        await asyncio.gather(*(model.pool.stop() for model in self._running))

    def _start(self, source: ModelSource) -> ServedModel:
        spec, dialect = spec_and_dialect(source)
        spec = replace(spec, first_gpu=self._first_gpu(source), device_ids=source.device_ids)
        files = _ModelFiles(source)
        launch = in_processes(spec, source.handler.path.parent, files.unpack)
        pool = WorkerPool(
            source.key,
            launch,
            spec.config.settings,
            PrometheusMetrics(source.key),
            find_pool=self._pool_to_call,
        )
        model = ServedModel(source, pool, dialect, files)
        self._running.add(model)
        pool.start()
        return model

    def _pool_to_call(self, reference: str) -> WorkerPool:
        """`reference` is NAME or NAME/VERSION, as a handler gave it to `surehand.call`."""
        name, _, version = reference.partition("/")
        model = self.find(name, version or None)
        if not model:
            known = [f"{each.source.name}/{each.source.version}" for each in self.versions(name)]
            advice = suggest(reference, known or self.names)
            raise UnknownModel(f"this server has no such model. {advice}")
        if model.source.classic:
            raise CallFailed("that model has a classic handler, which takes requests and not items")
        return model.pool

    def _first_gpu(self, source: ModelSource) -> int:
        """Each model starts on the GPU after the last model's, and its later versions stay there.

        Only workers know how many GPUs there are, so they wrap this number around.
        """
        settings = source.config.settings
        if not (settings.workers and rotates(settings.device)) or source.device_ids:
            return 0  # It takes every GPU, or names its own.
        if source.key not in self._first_gpus:
            self._first_gpus[source.key] = self._next_gpu
            self._next_gpu += settings.workers
        return self._first_gpus[source.key]

    def _publish(self, model: ServedModel) -> None:
        if replaced := self.models.get(model.source.key):
            self._in_background(self._unload(replaced))
        self.models[model.source.key] = model
        self.dialects = {type(each.dialect) for each in self.models.values()}
        export_gauges(model.pool)

    def _in_background(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)  # The event loop keeps only a weak reference to a task.
        task.add_done_callback(self._tasks.discard)

    async def _unload(self, model: ServedModel) -> None:
        await model.pool.drain()
        await model.pool.stop()
        self._running.remove(model)
        await asyncio.to_thread(model.files.remove)


async def _wait_for_load(pool: WorkerPool, limit: float | None) -> None:
    try:
        await asyncio.wait_for(pool.loaded(), limit)
    except asyncio.TimeoutError:
        raise SetupError(
            f"The load had not ended after {limit:.0f} s. If it needs longer, raise timeout."
        ) from None
