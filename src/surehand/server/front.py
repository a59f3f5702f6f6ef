"""The front process: KServe's data plane, started part by part so that it binds where told."""

from __future__ import annotations

import asyncio
import logging
import socket
import warnings
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import grpc
import uvicorn
from grpc_interceptor import AsyncExceptionToStatusInterceptor
from kserve import errors as kserve_errors
from kserve.model_repository import ModelRepository
from kserve.model_server import app
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from kserve.protocol.grpc.servicer import InferenceServicer
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from surehand.errors import NotFound, NotReady, RequestError, SetupError, quote
from surehand.protocol.messages import error_response
from surehand.server import rest, rpc
from surehand.server.model import PooledModel
from surehand.server.pool import Pool

GRACE_SECONDS = 30
_LARGEST_GRPC_MESSAGE = 2**31 - 1


@asynccontextmanager
async def front(pool: Pool, listener: socket.socket, grpc_address: str) -> AsyncIterator[int]:
    """Serves while open, and gives the gRPC port. Closing it finishes what was accepted."""
    _quieten()
    repository = ModelRepository()
    repository.update(PooledModel(pool.name, pool))
    plane, extension = _DataPlane(repository), ModelRepositoryExtension(repository)
    grpc_server = _grpc_server(_Servicer(plane, extension, pool), pool)
    try:
        grpc_port = grpc_server.add_insecure_port(grpc_address)
    except RuntimeError:
        raise SetupError(f"Cannot listen on {grpc_address}. Choose another --grpc-port.") from None
    http_server = _http_server(plane, extension, pool)
    await grpc_server.start()
    serving = asyncio.ensure_future(http_server.serve([listener]))
    try:
        yield grpc_port
    finally:
        http_server.should_exit = True
        await asyncio.gather(serving, grpc_server.stop(GRACE_SECONDS))


def _quieten() -> None:
    """KServe logs four lines for each request, and the form parser one for each bad form."""
    for name in ("kserve", "kserve.trace", "uvicorn"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", message="ORJSONResponse is deprecated")


class _DataPlane(DataPlane):  # type: ignore[misc]
    async def ready(self) -> bool:
        """KServe's own is true even when no model is."""
        return all([await model.healthy() for model in self.model_registry.get_models().values()])


class _Servicer(InferenceServicer):  # type: ignore[misc]
    def __init__(self, plane: _DataPlane, extension: Any, pool: Pool) -> None:
        super().__init__(plane, extension)
        self._pool = pool

    def _check_name(self, name: str) -> None:
        if name != self._pool.name:
            raise rpc.Refusal(_no_such(f"model {quote(name)}", self._pool))

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        self._check_name(request.model_name)
        return await rpc.infer(self._pool, request, request.parameters)

    async def ModelReady(self, request: Any, context: Any) -> Any:
        self._check_name(request.name)
        return await super().ModelReady(request, context)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        self._check_name(request.name)
        return await super().ModelMetadata(request, context)

    async def RepositoryModelLoad(self, request: Any, context: Any) -> None:
        raise rpc.Refusal(_no_such("repository API", self._pool))

    RepositoryModelUnload = RepositoryModelLoad


def _grpc_server(servicer: _Servicer, pool: Pool) -> Any:
    options = {
        "grpc.so_reuseport": 0,  # Or two servers would share the port, with no error.
        "grpc.max_receive_message_length": pool.settings.max_body_bytes,
        "grpc.max_send_message_length": _LARGEST_GRPC_MESSAGE,
    }
    interceptors = [AsyncExceptionToStatusInterceptor()]
    server = grpc.aio.server(interceptors=interceptors, options=list(options.items()))
    add_GRPCInferenceServiceServicer_to_server(servicer, server)
    return server


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command line owns the signals, because gRPC and the workers must stop too."""
        yield


def _http_server(plane: _DataPlane, extension: Any, pool: Pool) -> uvicorn.Server:
    async def not_found(request: Request, *_: object) -> Response:
        return _refuse(_no_such(f"{request.method} route {quote(request.url.path)}", pool))

    async def not_ready(*_: object) -> Response:
        return _refuse(NotReady("no worker has loaded the model yet"))

    async def ping(_: Request) -> Response:
        return JSONResponse({"status": "Healthy"}) if pool.ready else await not_ready()

    rest.add_inference_routes(app, pool)
    app.add_route("/ping", ping, methods=["GET"])
    # KServe's unload needs no credentials and cannot be undone. Its other POST routes would be
    # reached only for an unknown model, or to explain.
    app.add_route("/{path:path}", not_found, methods=["POST"])
    server = RESTServer("kserve.model_server:app", plane, extension, 0, grace_period=GRACE_SECONDS)
    server.create_application()
    server.config.access_log = False
    for missing in (404, kserve_errors.ModelNotFound):
        app.add_exception_handler(missing, not_found)
    for unready in (kserve_errors.ModelNotReady, kserve_errors.ServerNotReady):
        app.add_exception_handler(unready, not_ready)
    app.add_exception_handler(405, not_found)
    return _Uvicorn(server.config)


def _no_such(what: str, pool: Pool) -> NotFound:
    return NotFound(
        f'no {what}. This server has the model "{pool.name}": POST to /predictions/{pool.name}'
    )


def _refuse(error: RequestError) -> Response:
    return rest.to_http(error_response(error))
