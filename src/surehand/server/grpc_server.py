"""The gRPC server. surehand checks the key and runs inference; kserve's servicer does the rest."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import add_GRPCInferenceServiceServicer_to_server
from kserve.protocol.grpc.servicer import InferenceServicer

from surehand.core.errors import DeadlineExceeded, InvalidInput, QueueFull, RequestError
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.headers import join_headers
from surehand.core.protocol.messages import as_request_error, check_body_size
from surehand.core.settings import Settings
from surehand.core.telemetry import ID_HEADER, RequestStats, request_id
from surehand.server.auth import ApiKey, drop_redacted
from surehand.server.dialects import Dialect, NativeDialect
from surehand.server.endpoint import infer
from surehand.server.grpc_codec import GrpcError, InferMessage
from surehand.server.http_server import IDLE_SECONDS
from surehand.server.metrics import count_unrouted
from surehand.server.registry import ModelRegistry, ServedModel
from surehand.server.wrapper_dialect import dialect_on
from surehand.workers.pool import WorkerPool

_MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_METADATA_BYTES = 16_384
_MAX_CONCURRENT_READS = 4
_MAX_WAITING_READS = 4096  # Each call that waits holds up to 64 KiB of its message.
_SLOW_READ_SECONDS = 1
_PROBES = ("/ServerLive", "/ServerReady", "/ModelReady")


def grpc_server(
    registry: ModelRegistry, plane: Any, extension: Any, key: ApiKey | None, max_connections: int
) -> Any:
    settings = [pool.settings for pool in registry.pools] or [Settings()]
    options = {
        "grpc.so_reuseport": 0,  # Otherwise two servers could share the port in silence.
        "grpc.max_receive_message_length": max(each.max_body_bytes for each in settings),
        "grpc.http2.bdp_probe": 0,  # The probe lets megabytes of each unread message pile up.
        "grpc.max_send_message_length": _MAX_MESSAGE_BYTES,
        # Between these two limits, gRPC would refuse calls at random.
        "grpc.max_metadata_size": _MAX_METADATA_BYTES,
        "grpc.absolute_max_metadata_size": _MAX_METADATA_BYTES,
        "grpc.max_allowed_incoming_connections": max_connections,
        "grpc.server_handshake_timeout_ms": IDLE_SECONDS * 1000,
        "grpc.max_connection_idle_ms": IDLE_SECONDS * 1000,
        "grpc.keepalive_time_ms": IDLE_SECONDS * 1000,  # This finds a caller that has frozen.
    }
    interceptors = [AuthInterceptor(key, max(each.timeout for each in settings))]
    server = grpc.aio.server(interceptors=interceptors, options=list(options.items()))
    add_GRPCInferenceServiceServicer_to_server(_Servicer(plane, extension, registry, key), server)
    return server


def _refuse(error: RequestError) -> GrpcError:
    count_unrouted(RequestStats(request_id(None)), error)
    return GrpcError(error)


class _MessageReader:
    """gRPC gives a message's size only once it is all in memory, so few are read at a time."""

    def __init__(self) -> None:
        self._permits = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        self._reads = self._slow_reads = 0

    async def read(self, context: Any, seconds: float) -> Any:
        if self._reads >= _MAX_WAITING_READS:
            raise QueueFull("too many messages are arriving at once. Try again later")
        self._reads += 1
        try:
            return await self._read(context, seconds)
        finally:
            self._reads -= 1

    async def _read(self, context: Any, seconds: float) -> Any:
        async with self._permits:
            reading = asyncio.ensure_future(context.read())
            try:
                await asyncio.wait([reading], timeout=_SLOW_READ_SECONDS)
            except asyncio.CancelledError:
                reading.cancel()
                raise
        if reading.done():
            return reading.result()
        # A slow read gives up its permit and goes on, so that it holds up no other caller.
        self._slow_reads += 1
        try:
            if self._slow_reads > _MAX_CONCURRENT_READS:
                raise QueueFull("too many slow messages are arriving at once. Try again later")
            return await asyncio.wait_for(reading, seconds)
        except asyncio.TimeoutError:
            raise DeadlineExceeded("the message did not arrive within timeout") from None
        finally:
            self._slow_reads -= 1
            reading.cancel()


class AuthInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Checks the API key before a call's message is read.

    gRPC reads a unary call's message first, so each call is served as a stream of one message.
    """

    def __init__(self, key: ApiKey | None, timeout: float) -> None:
        self._key = key
        self._timeout = timeout
        self._probes, self._others = _MessageReader(), _MessageReader()

    async def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler = await continuation(details)
        if not handler:
            return None
        is_probe = details.method.endswith(_PROBES)

        async def answer(_: object, context: Any) -> Any:
            try:
                request = await self._authorize_and_read(
                    context, is_probe, handler.request_deserializer
                )
                return await handler.unary_unary(request, context)
            except GrpcError as error:
                code, text = error.status_code, error.details
            except Exception as error:  # gRPC's own answer would quote the exception.
                failure = _refuse(as_request_error(error))
                code, text = failure.status_code, failure.details
            request = None  # Otherwise the abort's traceback would keep the message in memory.
            return await context.abort(code, text, context.trailing_metadata() or ())

        return grpc.stream_unary_rpc_method_handler(answer, None, handler.response_serializer)

    async def _authorize_and_read(
        self, context: Any, is_probe: bool, parse: Callable[[bytes], Any]
    ) -> Any:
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
            raise _refuse(
                InvalidInput("the message is not valid protobuf for this method")
            ) from None
        except RequestError as error:
            raise _refuse(error) from None


class _Servicer(InferenceServicer):  # type: ignore[misc]
    def __init__(
        self, plane: Any, extension: Any, registry: ModelRegistry, key: ApiKey | None
    ) -> None:
        super().__init__(plane, extension)
        self._registry = registry
        self._key = key

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        metadata = context.invocation_metadata()
        headers = drop_redacted(join_headers(self._key.redact(metadata) if self._key else metadata))
        stats = RequestStats.begin(request_id(headers.get(ID_HEADER) or request.id), headers)
        try:
            model = self._model(request.model_name, request.model_version)
            dialect = dialect_on(WireFormat.V2, model)
            return await model_infer(model.pool, dialect, InferMessage(request), stats)
        finally:
            context.set_trailing_metadata(tuple(stats.headers().items()))

    async def ModelReady(self, request: Any, context: Any) -> Any:
        return pb.ModelReadyResponse(ready=self._model(request.name, request.version).pool.ready)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        model = self._model(request.name, request.version)
        described = await self._data_plane.model_metadata(request.name, model.source.version)
        versions = [each.source.version for each in self._registry.versions(request.name)]
        return pb.ModelMetadataResponse(**described, versions=versions)

    async def RepositoryModelLoad(self, request: Any, context: Any) -> None:
        """kserve's own load and unload would need no credentials, and could not be undone."""
        raise _refuse(NativeDialect.no_route("repository API", self._registry.names))

    RepositoryModelUnload = RepositoryModelLoad

    def _model(self, name: str, version: str = "") -> ServedModel:
        # Triton's clients always ask for version 1, so a model with one version ignores it.
        is_chosen = version and len(self._registry.versions(name)) > 1
        chosen = self._registry.v2_version(name, version) if is_chosen else None
        try:
            return self._registry.get(name, chosen, NativeDialect)
        except RequestError as error:
            raise _refuse(error) from None


async def model_infer(
    pool: WorkerPool, dialect: Dialect, message: InferMessage, stats: RequestStats
) -> Any:
    """Return the `ModelInferResponse`, or raise `GrpcError`."""
    try:
        with pool.open_request(stats) as request:
            size = message.size()
            check_body_size(size, pool.settings)
            pool.check_capacity()
            request.hold_bytes(size)
            return await infer(pool, request, partial(dialect.decode_grpc, message))
    except RequestError as error:
        raise GrpcError(error) from None
