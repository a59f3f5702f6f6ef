"""Starting and stopping the front end.

KServe's Python library answers the probe and metadata routes, so that they stay the same as on any
other KServe runtime. Its `ModelServer` always listens on every interface, so this module starts
the library's parts itself.
"""

from __future__ import annotations

import asyncio
import gc
import logging
import resource
import warnings
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from kserve.protocol.model_repository_extension import ModelRepositoryExtension

from surehand.server.cors import with_cors
from surehand.server.grpc_server import GrpcServer
from surehand.server.http_server import HttpServer
from surehand.server.kserve_routes import RegistryDataPlane, set_up_kserve_routes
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
    plane = RegistryDataPlane(registry)
    extension = ModelRepositoryExtension(plane.model_registry)
    grpc = GrpcServer(registry, api, plane, options, grpc_addresses, descriptors // 4)
    set_up_kserve_routes(registry, plane, extension)
    application = with_cors(Router(registry, api, options, descriptors * 3 // 8), options.origins)
    application = counting_responses(application)
    certificate = options.certificate
    tls = certificate.context if certificate else None
    http = HttpServer(application, descriptors // 2, lambda: registry.timeout, tls)
    gc.freeze()  # Otherwise each full collection would go through all that kserve has imported.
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
    """kserve logs four lines for each request, and the form parser one for each bad form."""
    for name in ("kserve", "kserve.trace", "uvicorn"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", message="ORJSONResponse is deprecated")


def _raise_open_file_limit() -> int:
    """Return the new limit. The usual one, 1,024, would allow few callers."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
