"""The calls that change the registry, with TorchServe's texts and statuses. It has no transport."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

from surehand.classic import replies
from surehand.classic.replies import TorchServeError
from surehand.core.errors import NotReady, SetupError, quote
from surehand.core.logs import logger
from surehand.repository.model_repository import ModelRepository
from surehand.repository.registering import (
    ArchiveNotFound,
    DownloadFailed,
    RegisterRequest,
    WorkerRange,
)
from surehand.repository.scanner import ModelVersion
from surehand.repository.sources import ModelSource
from surehand.repository.urls import redacted
from surehand.server.dialects import ClassicDialect
from surehand.server.registry import ModelRegistry, ServedModel
from surehand.server.reloading import reload

MAX_WORKERS = 256
_RUNTIMES = (None, "python", "python3")
_INTERNAL = "InternalServerException"


class Status(NamedTuple):
    text: str
    code: int = 200


_ACCEPTED = Status("Processing worker updates...", 202)


def refusal(status: int, message: str, kind: str = "BadRequestException") -> TorchServeError:
    return TorchServeError(replies.failure(status, message, kind))


def no_worker(name: str, version: str | None) -> TorchServeError:
    """The answer to a request for a classic model that has been scaled to 0."""
    model = f'"{name}" Version {version}"' if version else f'"{name}"'
    message = (
        f"Model {model} has no worker to serve inference request. Please use scale workers API to "
        "add workers. If this is a sequence inference, please check if it is closed, or expired; "
        "or exceeds maxSequenceJobQueueSize"
    )
    return TorchServeError(
        replies.failure(503, message, "ServiceUnavailableException"), NotReady.code
    )


class ModelApi:
    """Each call returns a `Status` or raises `TorchServeError`."""

    def __init__(self, registry: ModelRegistry, repository: ModelRepository) -> None:
        self._registry = registry
        self._repository = repository
        self._tasks: set[asyncio.Task[Status]] = set()

    async def register(self, request: RegisterRequest) -> Status:
        if request.url is None:
            raise refusal(400, "Parameter url is required.")
        if request.runtime not in _RUNTIMES:
            raise refusal(400, f"Invalid RuntimeType value: {request.runtime}")
        return await asyncio.shield(self._run_to_its_end(self._register(request)))

    async def scale(
        self, name: str, version: str | None, min_workers: int, max_workers: int, synchronous: bool
    ) -> Status:
        if max_workers < min_workers:
            raise refusal(400, "max_worker cannot be less than min_worker.")
        model = self._registry.get(name, version, ClassicDialect)
        _check_count(min_workers, "min_worker")
        self._scale(model, WorkerRange(min_workers, max_workers))
        if not synchronous:
            return _ACCEPTED
        try:
            await self._load(model, version)
        except TorchServeError:
            self._registry.get(name, version, ClassicDialect)  # It may have been unregistered.
            raise
        suffix = f", version: {version}" if version else ""
        return Status(f"Workers scaled to {min_workers} for model: {name}{suffix}")

    async def set_default(self, name: str, version: str) -> Status:
        if self._registry.find(name) and not self._registry.find(name, version):
            message = f"Model version {version} does not exist for model {name}"
            raise refusal(404, message, "ModelVersionNotFoundException")
        model = self._registry.get(name, version, ClassicDialect)
        try:
            await self._registry.set_default(model)
        except SetupError as error:
            raise _load_failure(model, version, error) from None
        logger.info("The default version of %s is now %s.", name, quote(version))
        return Status(f'Default version successfully updated for model "{name}" to "{version}"')

    async def unregister(self, name: str, version: str | None) -> Status:
        """It returns once the version has answered its open requests and its workers have ended."""
        model = self._registry.get(name, version, ClassicDialect)
        if model.is_default and len(self._registry.versions(name)) > 1:
            message = f"Cannot remove default version for model {name}"
            raise refusal(403, message, "InvalidModelVersionException")
        logger.info("Unregistering %s %s.", name, quote(model.source.version))
        await self._registry.remove(model)
        return Status(f'Model "{name}" unregistered')

    async def stored_versions(self) -> list[ModelVersion]:
        return await asyncio.to_thread(self._repository.every_version)

    async def load_from_store(self, name: str) -> bool:
        """Serve a model as its files stand now. Return False if there is no such model."""
        if versions := [each for each in await self.stored_versions() if each.name == name]:
            await reload(self._registry, self._repository, versions)
        if not (model := self._registry.find(name)):
            return False
        if model.pool.size == 0:
            self._scale(model, WorkerRange(1, 1))
        await self._registry.load(model)
        return True

    async def unregister_all(self, name: str) -> None:
        versions = sorted(self._registry.versions(name), key=lambda model: model.is_default)
        await asyncio.gather(*[self._registry.remove(model) for model in versions])

    async def _register(self, request: RegisterRequest) -> Status:
        model, workers = await self._add(request)
        name, version = model.source.name, model.source.version
        logger.info("Registered %s %s.", name, quote(version))
        self._scale(model, workers)
        title = f'Model "{name}" Version: {version} registered with {workers.least} initial workers'
        if not workers.least:
            return Status(f"{title}. Use scale workers API to add workers for the model.")
        if not request.synchronous:
            return _ACCEPTED
        try:
            await self._load(model, version)
        except TorchServeError:
            if self._registry.has(model):
                await self._registry.remove(model)
            else:  # Another call may have put the same version in its place.
                self._check_is_new(model.source)
            raise
        return Status(title)

    async def _add(self, request: RegisterRequest) -> tuple[ServedModel, WorkerRange]:
        try:
            source, workers = await asyncio.to_thread(self._repository.open_registered, request)
        except ArchiveNotFound as error:
            raise refusal(404, str(error), "ModelNotFoundException") from None
        except DownloadFailed as error:
            raise refusal(400, str(error), "DownloadArchiveException") from None
        except SetupError as error:
            raise refusal(400, str(error), "InvalidModelException") from None
        try:
            _check_count(workers.least, "initial_workers")
            self._check_is_new(source)
        except TorchServeError:
            with suppress(OSError):
                await asyncio.to_thread(shutil.rmtree, source.scratch)
            raise
        model = self._registry.add(source)
        model.url = redacted(request.url or "")
        return model, workers

    def _check_is_new(self, source: ModelSource) -> None:
        if self._registry.find(source.name, source.version):
            message = f"Model version {source.version} is already registered for model "
            raise refusal(409, message + source.name, "ConflictStatusException")

    def _scale(self, model: ServedModel, workers: WorkerRange) -> None:
        """As on TorchServe, a count that is within the range stays as it is."""
        pool = model.pool
        now = (pool.size or len(pool.workers)) if pool.is_loaded else 0
        model.worker_range = workers
        pool.scale(min(max(now, workers.least), workers.most) if workers.least else 0)

    async def _load(self, model: ServedModel, version: str | None) -> None:
        try:
            await self._registry.load(model)
        except SetupError as error:
            raise _load_failure(model, version, error) from None

    def _run_to_its_end(self, call: Coroutine[Any, Any, Status]) -> asyncio.Task[Status]:
        """gRPC cancels a call whose caller has left, which could leave a model half registered."""
        task = asyncio.ensure_future(call)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _check_count(workers: int, parameter: str) -> None:
    if not 0 <= workers <= MAX_WORKERS:
        raise refusal(400, f"{parameter} must be from 0 to {MAX_WORKERS}, not {workers}.")


def _load_failure(model: ServedModel, version: str | None, error: SetupError) -> TorchServeError:
    """The cause goes only to the log, as it may quote the handler's exception."""
    name = model.source.name
    logger.error("%s %s did not load. %s", name, quote(model.source.version), error)
    message = f"Failed to start workers for model {name} version: {version or 'null'}"
    return refusal(500, message, _INTERNAL)
