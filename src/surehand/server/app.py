"""The front process: KServe's data plane, started part by part so that it binds where told."""

from __future__ import annotations

import asyncio
import gc
import logging
import resource
import socket
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from kserve.model_repository import ModelRepository
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension

from surehand.core.errors import SetupError
from surehand.server.auth import ApiKey
from surehand.server.grpc_server import grpc_server
from surehand.server.http_server import http_server
from surehand.server.model import PooledModel
from surehand.server.registry import ModelRegistry

_SENDING_SECONDS = 5  # After the last deadline, for the answers to go out.


@asynccontextmanager
async def front(
    registry: ModelRegistry, listener: socket.socket, grpc_address: str, key: ApiKey | None
) -> AsyncIterator[int]:
    """Serves while open, and gives the gRPC port. Closing it finishes what was accepted."""
    _quieten()
    _allow_many_connections()
    plane = _DataPlane(registry)
    extension = ModelRepositoryExtension(plane.model_registry)
    grpc = grpc_server(registry, plane, extension, key)
    try:
        grpc_port = grpc.add_insecure_port(grpc_address)
    except RuntimeError:
        raise SetupError(f"Cannot listen on {grpc_address}. Choose another --grpc-port.") from None
    http = http_server(registry, plane, extension, key)
    gc.freeze()  # Or each full collection would go through all that KServe imports.
    await grpc.start()
    serving = asyncio.ensure_future(http.serve([listener]))
    try:
        yield grpc_port
    finally:
        grace = max(pool.settings.timeout for pool in registry.pools.values()) + _SENDING_SECONDS
        http.config.timeout_graceful_shutdown = int(grace)
        http.should_exit = True
        await asyncio.gather(serving, grpc.stop(grace))


def _quieten() -> None:
    """KServe logs four lines for each request, and the form parser one for each bad form."""
    for name in ("kserve", "kserve.trace", "uvicorn"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", message="ORJSONResponse is deprecated")


def _allow_many_connections() -> None:
    """At the usual 1,024, a crowd of callers would leave none to start a worker with."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _Repository(ModelRepository):  # type: ignore[misc]
    def __init__(self, registry: ModelRegistry) -> None:
        super().__init__()
        self._registry = registry

    def get_model(self, name: str) -> PooledModel | None:
        return self.get_models().get(name)

    def get_models(self) -> dict[str, PooledModel]:
        return {
            name: PooledModel(name, self._registry.pools[name]) for name in self._registry.names
        }


class _DataPlane(DataPlane):  # type: ignore[misc]
    """KServe's own is live and ready whatever becomes of the models."""

    def __init__(self, registry: ModelRegistry) -> None:
        super().__init__(_Repository(registry))
        self._registry = registry

    async def live(self) -> dict[str, str]:
        return {"status": "alive" if self._registry.alive else "dead"}

    async def ready(self) -> bool:
        return self._registry.ready
