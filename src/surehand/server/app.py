"""Starting and stopping the front end."""

from __future__ import annotations

import asyncio
import gc
import logging
import resource
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from surehand.server.cors import with_cors
from surehand.server.grpc_server import GrpcServer
from surehand.server.http_server import HttpServer
from surehand.server.management.api import ModelApi
from surehand.server.options import ServerOptions
from surehand.server.registry import ModelRegistry
from surehand.server.router import Router
from surehand.server.torchserve_metrics import counting_responses

_SENDING_SECONDS = 5  # How long the last responses get to go out, after the last deadline.
_ABORTING_SECONDS = 0.5  # How long the 503s get to go out, after the requests are aborted.
_MAX_DESCRIPTORS = 65_536  # Connections take memory too, so a higher ulimit allows no more of them.


@asynccontextmanager
async def front_end(
    registry: ModelRegistry,
    api: ModelApi | None,
    options: ServerOptions,
    grpc_addresses: Sequence[str],
    aborted: asyncio.Event,
) -> AsyncIterator[list[int]]:
    """Serve HTTP and gRPC, and yield the port of each gRPC address.

    Leaving waits for the accepted requests, until `aborted` is set.
    """
    _quieten_libraries()
    # HTTP gets half of the descriptors and gRPC a quarter, so that a worker can always start.
    descriptors = min(_raise_open_file_limit(), _MAX_DESCRIPTORS)
    grpc = GrpcServer(registry, api, options, grpc_addresses, descriptors // 4)
    application = with_cors(Router(registry, api, options, descriptors * 3 // 8), options.origins)
    application = counting_responses(application)
    certificate = options.certificate
    tls = certificate.context if certificate else None
    http = HttpServer(application, descriptors // 2, lambda: registry.timeout, tls)
    gc.freeze()  # Otherwise each full collection would go through all that has been imported.
    gc.set_threshold(5000)  # At the usual 700, every burst of requests starts a collection.
    await grpc.start()
    serving = asyncio.ensure_future(http.serve(options.listeners))
    try:
        yield grpc.ports
    finally:
        grace = registry.timeout + _SENDING_SECONDS
        http.config.timeout_graceful_shutdown = int(grace)
        http.should_exit = True
        aborting = asyncio.ensure_future(_disconnect_when(aborted, http, grpc))
        await asyncio.gather(serving, grpc.stop(grace))
        aborting.cancel()


async def _disconnect_when(aborted: asyncio.Event, http: HttpServer, grpc: GrpcServer) -> None:
    await aborted.wait()
    await asyncio.sleep(_ABORTING_SECONDS)
    http.abort_connections()
    await grpc.stop(0)


def _quieten_libraries() -> None:
    """uvicorn logs its start and stop, and the form parser a line for each bad form."""
    logging.getLogger("uvicorn").setLevel(logging.WARNING)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


def _raise_open_file_limit() -> int:
    """Return the new limit. The usual one, 1,024, would allow few callers."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
