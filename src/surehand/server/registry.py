"""The versions of the models that one server has, and which of each model's is the default."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from surehand.core.devices.selection import rotates
from surehand.core.errors import CallFailed, RequestError, SetupError, UnknownModel, suggest
from surehand.core.settings import Settings
from surehand.repository.registering import WorkerRange
from surehand.repository.sources import ModelSource, key_of
from surehand.server import metrics, torchserve_metrics
from surehand.server.dialects import ClassicDialect, Dialect, NativeDialect, spec_and_dialect
from surehand.server.model_files import ModelFiles
from surehand.server.unloading import Unloader
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool


@dataclass(eq=False)
class ServedModel:
    """One version of one model. It may have no workers until a request comes."""

    source: ModelSource
    pool: WorkerPool
    dialect: Dialect
    files: ModelFiles
    metrics: metrics.PrometheusMetrics
    is_default: bool = False
    is_from_start: bool = False
    is_approved: bool = False
    """Whether it has been the default, or was there at the start, and so needs no `check`."""
    url: str | None = None
    """What the management API was given, if that registered it."""
    worker_range: WorkerRange | None = None
    """What the management API last asked for."""

    @property
    def key(self) -> str:
        return key_of(self.source.name, self.source.version, self.is_default)


Check = Callable[[ServedModel, ServedModel], Awaitable[None]]
"""Takes the default version and its loaded successor. Raising `SetupError` keeps the first."""


class VersionRefused(SetupError):
    """A version loaded, but did not pass the `Check`."""


class ModelRegistry:
    def __init__(self, max_loaded: int | None = None, check: Check | None = None) -> None:
        self.dialects: set[type[Dialect]] = {ClassicDialect}
        """Those that the models have. A route of any other dialect is not served."""
        self.unloader = Unloader(lambda: [model.pool for model in self._running], max_loaded)
        self._check = check
        self._versions: dict[str, dict[str, ServedModel]] = {}
        self._defaults: dict[str, ServedModel] = {}
        self._running: set[ServedModel] = set()
        """The served models, and those that are loading or finishing their last requests."""
        self._calls = itertools.count()
        self._last_changes: dict[str, int] = {}
        """For each model, the number of the call that last chose its default or removed it."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._first_gpus: dict[str, int] = {}
        self._next_gpu = 0
        self._started_at = time.monotonic()

    @property
    def models(self) -> dict[str, ServedModel]:
        """Every version that takes requests, by its key."""
        return {
            each.key: each for versions in self._versions.values() for each in versions.values()
        }

    @property
    def ready(self) -> bool:
        """At the start, each model gets its `chunk_timeout` to load. After that, one is enough.

        A server with no model to run is ready, so that one can be registered.
        """
        age, models = time.monotonic() - self._started_at, self.models.values()
        first = [each.pool for each in models if each.is_from_start and not each.pool.ready]
        if any(pool.is_starting and age < pool.settings.chunk_timeout for pool in first):
            return False
        expected = [
            each.pool
            for each in self._defaults.values()
            if each.pool.size != 0 and (each.is_from_start or not each.pool.is_starting)
        ]
        return not expected or any(pool.ready for pool in expected)

    @property
    def alive(self) -> bool:
        """False if a model that once loaded now cannot, and a restart would harm no other."""
        pools = self.pools
        can_answer = any(pool.workers for pool in pools) or any(
            model.pool.ready for model in self._defaults.values()
        )
        return can_answer or not any(pool.is_broken for pool in pools)

    @property
    def pools(self) -> list[WorkerPool]:
        return [model.pool for model in self.models.values()]

    @property
    def names(self) -> list[str]:
        return list(self._defaults)

    @property
    def timeout(self) -> float:
        """The longest deadline of any request."""
        return max((each.pool.settings.timeout for each in self._running), default=Settings.timeout)

    @property
    def default_dialect(self) -> type[Dialect]:
        """It answers a request that names no known model: the one that all share, or the native."""
        return next(iter(self.dialects)) if len(self.dialects) == 1 else NativeDialect

    def versions(self, name: str) -> list[ServedModel]:
        return list(self._versions.get(name, {}).values())

    def find(self, name: str, version: str | None = None) -> ServedModel | None:
        if version is None:
            return self._defaults.get(name)
        return self._versions.get(name, {}).get(version)

    def has(self, model: ServedModel) -> bool:
        return self.find(model.source.name, model.source.version) is model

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

    def add_at_start(self, source: ModelSource) -> ServedModel:
        """A default version loads at once, if there is room, and answers 503 until it has."""
        loads_now = (source.is_default or source.is_listed) and self.unloader.has_room
        model = self._create(source, source.key)
        model.is_from_start = model.is_approved = True
        self._publish(model, as_default=source.is_default)
        if loads_now:
            model.pool.start()
        else:
            model.pool.unload()
        return model

    def add(self, source: ModelSource) -> ServedModel:
        """Serve a version, which loads at its first request. A model's first is its default."""
        default = self.find(source.name)
        is_default = not default or default.source.version == source.version
        model = self._create(source, key_of(source.name, source.version, is_default))
        model.pool.unload()
        self._publish(model, as_default=is_default)
        return model

    async def swap_in(self, source: ModelSource) -> None:
        """Load a version beside the default one, and make it the default only after warm-up."""
        old, model = self.find(source.name), self._create(source, source.name)
        call = next(self._calls)
        try:
            await self._prepare(model, old)
            if not self._is_latest(source.name, call):
                raise SetupError("A later call changed the model while this version loaded.")
        except BaseException:
            self._retire(model)
            raise
        self._publish(model, as_default=True)

    async def replace(self, source: ModelSource) -> None:
        """Like `add`, but any old one of that version goes on until this one has loaded."""
        model = self._create(source, key_of(source.name, source.version, False))
        try:
            await self.load(model)
            if not self.versions(source.name):
                raise SetupError("The model was unregistered while this version loaded.")
        except BaseException:
            self._retire(model)
            raise
        old = self.find(source.name, source.version)
        self._publish(model, as_default=bool(old and old.is_default))

    async def set_default(self, model: ServedModel, *, is_checked: bool = False) -> None:
        """The old default answers until this one has loaded, and stays if it cannot."""
        name, call, was_loaded = model.source.name, next(self._calls), model.pool.is_loaded
        if not model.is_default:
            if model.pool.size == 0:
                model.worker_range = None
                model.pool.scale(model.source.config.settings.workers)
            try:
                await self._prepare(model, self.find(name) if is_checked else None)
            except BaseException:
                if not was_loaded:
                    model.pool.unload_when_idle()
                raise
            if not self.has(model):
                raise SetupError("It was unregistered while it loaded.")
        if self._is_latest(name, call):
            self._publish(model, as_default=True)

    async def load(self, model: ServedModel) -> None:
        """Wait for a version to have its workers, or raise `SetupError`."""
        limit = self._load_timeout(model)
        try:
            await asyncio.wait_for(model.pool.scaled(), limit)
        except asyncio.TimeoutError:
            raise SetupError(
                f"The load had not ended after {limit:.0f} s. If it needs longer, raise timeout."
            ) from None

    def remove(self, model: ServedModel) -> Awaitable[None]:
        """It takes no more requests. The result completes once its workers and files are gone."""
        name = model.source.name
        del self._versions[name][model.source.version]
        if not self._versions[name]:
            del self._versions[name]
            self._defaults.pop(name, None)  # It has none if that version's archive was refused.
            self._last_changes[name] = next(self._calls)
        elif model.is_default:
            self._publish(self.versions(name)[0], as_default=True)
        self._note_dialects()
        torchserve_metrics.remove_series(model.source, name not in self._versions)
        return asyncio.shield(self._retire(model))

    def abort_requests(self) -> None:
        for model in self._running:
            model.pool.abort_requests()

    async def stop(self) -> None:
        for model in self._running:
            model.files.cancelled.set()
        await asyncio.gather(*(model.pool.stop() for model in self._running))

    def _create(self, source: ModelSource, label: str) -> ServedModel:
        spec, dialect = spec_and_dialect(source)
        spec = replace(spec, first_gpu=self._first_gpu(source), device_ids=source.device_ids)
        files, measures = ModelFiles(source), metrics.PrometheusMetrics(label)
        pool: WorkerPool = WorkerPool(
            source.name,
            in_processes(spec, source.handler.path.parent, files.unpack, lambda: pool.size),
            spec.config.settings,
            measures,
            find_pool=self._pool_to_call,
            request_start=self.unloader.request_start,
        )
        pool.label = label
        model = ServedModel(source, pool, dialect, files, measures)
        self._running.add(model)
        return model

    async def _prepare(self, model: ServedModel, old: ServedModel | None) -> None:
        await self.load(model)
        if model.pool.size == 0:
            raise SetupError("It was scaled to 0 workers while it loaded.")
        if old and self._check and not model.is_approved:
            await self._check(old, model)

    def _is_latest(self, name: str, call: int) -> bool:
        """Return False if a later call has already changed the model, or else record this call."""
        self._last_changes[name] = max(call, self._last_changes.get(name, call))
        return self._last_changes[name] == call

    def _load_timeout(self, model: ServedModel) -> float | None:
        """Return how long `load` waits.

        There is no limit for a version that `swap_in` or `replace` is loading, if the model has no
        default that has ever loaded.
        """
        source, default = model.source, self.find(model.source.name)
        seconds = max(
            model.pool.settings.timeout,
            source.classic.startup_timeout if source.classic and model.url else 0,
        )
        limit = default.pool.reload_timeout(seconds) if default else None
        return limit or (seconds if self.has(model) else None)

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
        if source.name not in self._first_gpus:
            self._first_gpus[source.name] = self._next_gpu
            self._next_gpu += settings.workers
        return self._first_gpus[source.name]

    def _publish(self, model: ServedModel, *, as_default: bool) -> None:
        name, version = model.source.name, model.source.version
        replaced, old_default = self.find(name, version), self.find(name)
        self._versions.setdefault(name, {})[version] = model
        if replaced and replaced is not model:
            self._retire(replaced)
        if as_default:
            self._defaults[name] = model
            model.is_default = model.is_approved = True
            if old_default and old_default is not model and self.has(old_default):
                old_default.is_default = False
                self._relabel(old_default)
        self._relabel(model)
        self._note_dialects()

    def _relabel(self, model: ServedModel) -> None:
        """The default version's metrics go by the model's name, whichever version that is."""
        old_label, model.pool.label = model.pool.label, model.key
        model.metrics.relabel(model.key)
        metrics.export_gauges(model.pool)
        self._forget_if_unused(old_label)

    def _forget_if_unused(self, label: str) -> None:
        if label not in self.models and all(each.pool.label != label for each in self._running):
            metrics.forget(label)

    def _note_dialects(self) -> None:
        """With no model, the management API is all that there is, and that is TorchServe's."""
        self.dialects = {type(each.dialect) for each in self.models.values()} or {ClassicDialect}

    def _retire(self, model: ServedModel) -> asyncio.Task[None]:
        task = asyncio.ensure_future(self._stop_when_drained(model))
        self._tasks.add(task)  # The event loop keeps only a weak reference to a task.
        task.add_done_callback(self._tasks.discard)
        return task

    async def _stop_when_drained(self, model: ServedModel) -> None:
        await model.pool.drain()
        model.files.cancelled.set()
        await model.pool.stop()
        self._running.remove(model)
        self._forget_if_unused(model.pool.label)
        if all(each.source.name != model.source.name for each in self._running):
            metrics.forget_classic(model.source.name)
            self._first_gpus.pop(model.source.name, None)
            self._last_changes.pop(model.source.name, None)
        await asyncio.to_thread(model.files.remove)
