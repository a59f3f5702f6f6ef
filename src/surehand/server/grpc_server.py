"""The front's gRPC side: the key, inference, and KServe's servicer for the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import grpc
from grpc_interceptor import AsyncExceptionToStatusInterceptor
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from kserve.protocol.grpc.servicer import InferenceServicer

from surehand.errors import NotFound, RequestError, Unauthorized
from surehand.server import rpc
from surehand.server.api_key import ApiKey
from surehand.server.fleet import Fleet
from surehand.server.meters import NO_MODEL
from surehand.server.pool import Pool
from surehand.telemetry.trace import ID_HEADER, Trace, request_id

_LARGEST_MESSAGE = 2**31 - 1
_PROBES = ("/ServerLive", "/ServerReady", "/ModelReady")


def grpc_server(fleet: Fleet, plane: Any, extension: Any, key: ApiKey | None) -> Any:
    options = {
        "grpc.so_reuseport": 0,  # Or two servers would share the port, with no error.
        "grpc.max_receive_message_length": max(
            pool.settings.max_body_bytes for pool in fleet.pools.values()
        ),
        "grpc.max_send_message_length": _LARGEST_MESSAGE,
    }
    interceptors = [*([_Door(key)] if key else []), AsyncExceptionToStatusInterceptor()]
    server = grpc.aio.server(interceptors=interceptors, options=list(options.items()))
    add_GRPCInferenceServiceServicer_to_server(_Servicer(plane, extension, fleet), server)
    return server


def _refusal(error: RequestError) -> rpc.Refusal:
    Trace(request_id(None)).end(NO_MODEL.model, error, NO_MODEL.measure)
    return rpc.Refusal(error)


class _Door(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, key: ApiKey) -> None:
        self._key = key

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        try:
            if not details.method.endswith(_PROBES):
                self._key.check(dict(details.invocation_metadata))
        except Unauthorized as error:
            refusal = _refusal(error)

            async def refuse(_: object, context: Any) -> None:
                await context.abort(refusal.status_code, refusal.details)

            # As a stream, so that a stranger's message is never read.
            return grpc.stream_unary_rpc_method_handler(refuse)
        return await continuation(details)


class _Servicer(InferenceServicer):  # type: ignore[misc]
    def __init__(self, plane: Any, extension: Any, fleet: Fleet) -> None:
        super().__init__(plane, extension)
        self._fleet = fleet

    def _pool(self, name: str) -> Pool:
        try:
            return self._fleet.pool(name)
        except NotFound as error:
            raise _refusal(error) from None

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        offered = dict(context.invocation_metadata()).get(ID_HEADER)
        trace = Trace(request_id(offered or request.id))
        try:
            pool = self._pool(request.model_name)
            return await rpc.infer(pool, request, request.parameters, trace)
        finally:
            context.set_trailing_metadata(tuple(trace.headers().items()))

    async def ModelReady(self, request: Any, context: Any) -> Any:
        self._pool(request.name)
        return await super().ModelReady(request, context)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        self._pool(request.name)
        return await super().ModelMetadata(request, context)

    async def RepositoryModelLoad(self, request: Any, context: Any) -> None:
        raise _refusal(self._fleet.no_such("repository API"))

    RepositoryModelUnload = RepositoryModelLoad
