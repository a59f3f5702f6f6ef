"""The management API as SageMaker's multi-model endpoints use it: to load and unload models."""

from __future__ import annotations

import re

import psutil

from surehand.classic import replies
from surehand.classic.replies import TorchServeError
from surehand.core.devices.resources import usable_memory
from surehand.core.errors import SetupError, quote
from surehand.core.logs import logger
from surehand.repository.registering import RegisterRequest
from surehand.repository.sagemaker_settings import workers_per_model
from surehand.server.management.api import ModelApi, Status, refusal
from surehand.server.registry import ServedModel

# Only the text of a load's error comes back from a worker.
_OUT_OF_MEMORY = re.compile(r"(?i)MemoryError|(out|want) of memory|allocate memory|bad_alloc")


class MultiModelApi(ModelApi):
    async def register(self, request: RegisterRequest) -> Status:
        """Return once the model has loaded. Only `url` and `model_name` are used."""
        name = request.model_name
        if not name:
            raise refusal(400, "Parameter model_name is required.")
        if self._registry.find(name):
            raise refusal(409, f"Model {name} is already registered.", "ConflictStatusException")
        try:
            workers = max(1, workers_per_model())
        except SetupError as error:
            raise refusal(500, str(error), "InternalServerException") from None
        return await super().register(RegisterRequest(request.url, name, initial_workers=workers))

    async def scale(
        self, name: str, version: str | None, min_workers: int, max_workers: int, synchronous: bool
    ) -> Status:
        raise TorchServeError(replies.read_only())

    async def _load(self, model: ServedModel, version: str | None) -> None:
        # A load that exhausts the memory could get another model's worker killed, so look first.
        # The first model is always tried, as its folder may hold files that it never reads.
        if len(self._registry.names) > 1 and _size_of(model) > _available_memory():
            logger.error("%s is larger than the free memory.", quote(model.source.name))
            raise _out_of_memory()
        try:
            await super()._load(model, version)
        except TorchServeError as error:
            raise (
                _out_of_memory() if _OUT_OF_MEMORY.search(str(error.__context__)) else error
            ) from None


def _out_of_memory() -> TorchServeError:
    """On this status, SageMaker unloads other models and tries again."""
    return TorchServeError(replies.failure(507, "Out of resources"), "out_of_memory")


def _size_of(model: ServedModel) -> int:
    if archive := model.source.archive:
        return archive.members.total_size
    return sum(path.stat().st_size for path in model.source.model_dir.rglob("*") if path.is_file())


def _available_memory() -> int:
    return min(int(psutil.virtual_memory().available), usable_memory())
