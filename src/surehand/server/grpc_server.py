"""The front's gRPC side: the key, inference, and KServe's servicer for the rest."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from kserve.protocol.grpc.servicer import InferenceServicer

from surehand.core.errors import DeadlineExceeded, InvalidInput, NotFound, QueueFull, RequestError
from surehand.core.telemetry.request_stats import ID_HEADER, RequestStats, request_id
from surehand.server import classic_rpc, grpc_codec
from surehand.server.auth import ApiKey
from surehand.server.metrics import NO_MODEL
from surehand.server.registry import ModelRegistry
from surehand.workers.pool import WorkerPool

_LARGEST_MESSAGE = 2**31 - 1
_READS_AT_ONCE = 4
_TURN_SECONDS = 1
_PROBES = ("/ServerLive", "/ServerReady", "/ModelReady")


def grpc_server(registry: ModelRegistry, plane: Any, extension: Any, key: ApiKey | None) -> Any:
    settings = [pool.settings for pool in registry.pools.values()]
    options = {
        "grpc.so_reuseport": 0,  # Or two servers would share the port, with no error.
        "grpc.max_receive_message_length": max(each.max_body_bytes for each in settings),
        "grpc.http2.bdp_probe": 0,  # It would let megabytes of each unread message pile up.
        "grpc.max_send_message_length": _LARGEST_MESSAGE,
    }
    interceptors = [_Door(key, max(each.timeout for each in settings))]
    server = grpc.aio.server(interceptors=interceptors, options=list(options.items()))
    add_GRPCInferenceServiceServicer_to_server(_Servicer(plane, extension, registry), server)
    return server


def _refusal(error: RequestError) -> grpc_codec.Refusal:
    RequestStats(request_id(None)).end(NO_MODEL.model, error, NO_MODEL.measure)
    return grpc_codec.Refusal(error)


class _Intake:
    """gRPC tells a message's size only once it is all in memory, so few are read at a time."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_READS_AT_ONCE)
        self._slow_reads = 0

    async def read(self, context: Any, seconds: float) -> Any:
        async with self._turns:
            reading = asyncio.ensure_future(context.read())
            try:
                await asyncio.wait([reading], timeout=_TURN_SECONDS)
            except asyncio.CancelledError:
                reading.cancel()
                raise
        if reading.done():
            return reading.result()
        # It goes on outside its turn, so that a slow sender holds nobody up.
        self._slow_reads += 1
        try:
            if self._slow_reads > _READS_AT_ONCE:
                raise QueueFull("too many slow messages are arriving at once. Try again later")
            return await asyncio.wait_for(reading, seconds)
        except asyncio.TimeoutError:
            raise DeadlineExceeded("the message did not arrive within timeout") from None
        finally:
            self._slow_reads -= 1
            reading.cancel()


class _Door(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Serves each call as a stream of one message, which is read only once the call is let in."""

    def __init__(self, key: ApiKey | None, timeout: float) -> None:
        self._key = key
        self._timeout = timeout
        self._probes, self._others = _Intake(), _Intake()

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler = await continuation(details)
        if not handler:
            return None
        is_probe = details.method.endswith(_PROBES)

        async def answer(_: object, context: Any) -> Any:
            try:
                request = await self._let_in(context, is_probe, handler.request_deserializer)
                return await handler.unary_unary(request, context)
            except grpc_codec.Refusal as refusal:
                code, text = refusal.status_code, refusal.details
            request = None  # Or the traceback of the abort would keep it.
            return await context.abort(code, text, context.trailing_metadata() or ())

        return grpc.stream_unary_rpc_method_handler(answer, None, handler.response_serializer)

    async def _let_in(self, context: Any, is_probe: bool, parse: Callable[[bytes], Any]) -> Any:
        try:
            if self._key and not is_probe:
                self._key.check(dict(context.invocation_metadata()))
            content = await (self._probes if is_probe else self._others).read(
                context, self._timeout
            )
            if content is grpc.aio.EOF:
                raise InvalidInput("the call has no message")
            return parse(content)
        except DecodeError:
            raise _refusal(
                InvalidInput("the message is not valid protobuf for this method")
            ) from None
        except RequestError as error:
            raise _refusal(error) from None


class _Servicer(InferenceServicer):  # type: ignore[misc]
    def __init__(self, plane: Any, extension: Any, registry: ModelRegistry) -> None:
        super().__init__(plane, extension)
        self._registry = registry

    def _pool(self, name: str, version: str = "") -> WorkerPool:
        # Triton's clients ask for version 1 by habit.
        has_choice = len(self._registry.versions(name)) > 1
        try:
            return self._registry.pool(name, version if version and has_choice else None)
        except NotFound as error:
            raise _refusal(error) from None

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        offered = dict(context.invocation_metadata()).get(ID_HEADER)
        stats = RequestStats(request_id(offered or request.id))
        try:
            pool = self._pool(request.model_name, request.model_version)
            decode: grpc_codec.Decode = partial(grpc_codec.decode, request.parameters)
            if classic := self._registry.source(pool).classic:
                decode = partial(classic_rpc.decode, classic)
            return await grpc_codec.infer(pool, request, decode, stats)
        finally:
            context.set_trailing_metadata(tuple(stats.headers().items()))

    async def ModelReady(self, request: Any, context: Any) -> Any:
        self._pool(request.name)
        return await super().ModelReady(request, context)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        self._pool(request.name)
        return await super().ModelMetadata(request, context)

    async def RepositoryModelLoad(self, request: Any, context: Any) -> None:
        raise _refusal(self._registry.no_such("repository API"))

    RepositoryModelUnload = RepositoryModelLoad
