"""The gRPC server: its limits, the check of the key, and the Open Inference Protocol's methods."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_interceptor.exceptions import GrpcException

from surehand.core.errors import DeadlineExceeded, InvalidInput, QueueFull, RequestError, SetupError
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.messages import as_request_error
from surehand.core.schema.model_schema import ModelSchema, without_parameters
from surehand.core.settings import Settings
from surehand.core.telemetry import ID_HEADER, RequestStats, request_id
from surehand.server.auth import ApiKey
from surehand.server.dialects import Dialect, NativeDialect
from surehand.server.endpoint import infer
from surehand.server.grpc_codec import GrpcError, InferMessage, admit, call_headers, count_refusal
from surehand.server.grpc_messages import open_inference_service, pb
from surehand.server.grpc_repository import RepositoryCalls
from surehand.server.http_server import IDLE_SECONDS
from surehand.server.management.api import ModelApi
from surehand.server.management.parameters import MAX_BODY_BYTES
from surehand.server.openapi import published_schema
from surehand.server.options import ServerOptions
from surehand.server.registry import ModelRegistry, ServedModel
from surehand.server.routes import server_metadata
from surehand.server.torchserve_grpc.inference import inference_service
from surehand.server.torchserve_grpc.management import management_service
from surehand.server.wrapper_routes import dialect_on
from surehand.workers.pool import WorkerPool

_MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_METADATA_BYTES = 16_384
_MAX_CONCURRENT_READS = 4
_MAX_WAITING_READS = 4096  # Each call that waits holds up to 64 KiB of its message.
_SLOW_READ_SECONDS = 1
_PROBES = ("/ServerLive", "/ServerReady", "/ModelReady", "/Ping")


class GrpcServer:
    """Serves everything at the first address. If there is a second, writes go only to that one."""

    def __init__(
        self,
        registry: ModelRegistry,
        api: ModelApi | None,
        options: ServerOptions,
        addresses: Sequence[str],
        max_connections: int,
    ) -> None:
        self.ports: list[int] = []
        self._servers: list[Any] = []
        self._options = options
        self._timeout = registry.timeout
        self._max_connections = max_connections // len(addresses)
        sizes = [pool.settings.max_body_bytes for pool in registry.pools]
        if api or not sizes:  # gRPC's limit cannot change when a model is registered.
            sizes.append(Settings.max_body_bytes)
        server = self._listen(addresses[0], "--grpc-port", max(sizes))
        writes: ModelApi | RequestError | None = api
        if addresses[1:]:
            management = self._listen(addresses[1], "--grpc-management-port", MAX_BODY_BYTES)
            repository = open_inference_service(RepositoryCalls(registry, api).methods())
            management.add_generic_rpc_handlers([management_service(registry, api), repository])
            writes = api and _elsewhere(f"the gRPC management port, {self.ports[1]}")
        elif options.management:  # If HTTP's inference port takes no writes, nor does this one.
            writes = api and _elsewhere("the management port. For gRPC, add --grpc-management-port")
        methods = _Calls(registry, options.key).methods()
        services = [
            open_inference_service(methods | RepositoryCalls(registry, writes).methods()),
            inference_service(registry, options.key),
            management_service(registry, writes),
        ]
        server.add_generic_rpc_handlers(services)

    async def start(self) -> None:
        await asyncio.gather(*(server.start() for server in self._servers))

    async def stop(self, grace: float) -> None:
        await asyncio.gather(*(server.stop(grace) for server in self._servers))

    def _listen(self, address: str, flag: str, max_message_bytes: int) -> Any:
        options = {
            "grpc.so_reuseport": 0,  # Otherwise two servers could share the port in silence.
            "grpc.max_receive_message_length": max_message_bytes,
            "grpc.http2.bdp_probe": 0,  # The probe lets megabytes of each unread message pile up.
            "grpc.max_send_message_length": _MAX_MESSAGE_BYTES,
            # Between these two limits, gRPC would refuse calls at random.
            "grpc.max_metadata_size": _MAX_METADATA_BYTES,
            "grpc.absolute_max_metadata_size": _MAX_METADATA_BYTES,
            "grpc.max_allowed_incoming_connections": self._max_connections,
            "grpc.server_handshake_timeout_ms": IDLE_SECONDS * 1000,
            "grpc.max_connection_idle_ms": IDLE_SECONDS * 1000,
            "grpc.keepalive_time_ms": IDLE_SECONDS * 1000,  # This finds a caller that has frozen.
        }
        interceptors = [AuthInterceptor(self._options.key, self._timeout)]
        server = grpc.aio.server(interceptors=interceptors, options=list(options.items()))
        try:
            if certificate := self._options.certificate:
                credentials = grpc.ssl_server_credentials([(certificate.key, certificate.chain)])
                self.ports.append(server.add_secure_port(address, credentials))
            else:
                self.ports.append(server.add_insecure_port(address))
        except RuntimeError:
            raise SetupError(f"Cannot listen on {address}. Choose another {flag}.") from None
        self._servers.append(server)
        return server


def _elsewhere(place: str) -> RequestError:
    return RequestError(f"Models are changed on {place}.", status=405, code="forbidden")


def _refuse(error: RequestError) -> GrpcError:
    count_refusal(error)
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
                return await (handler.unary_unary or handler.unary_stream)(request, context)
            except GrpcException as error:
                code, text = error.status_code, error.details
            except Exception as error:  # gRPC's own answer would quote the exception.
                failure = _refuse(as_request_error(error))
                code, text = failure.status_code, failure.details
            request = None  # Otherwise the abort's traceback would keep the message in memory.
            return await context.abort(code, text, context.trailing_metadata() or ())

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(answer, None, handler.response_serializer)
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


class _Calls:
    """The Open Inference Protocol's methods."""

    def __init__(self, registry: ModelRegistry, key: ApiKey | None) -> None:
        self._registry = registry
        self._key = key

    def methods(self) -> dict[str, Any]:
        return {
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ServerMetadata": self._server_metadata,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelInfer": self._model_infer,
        }

    async def _server_live(self, request: Any, context: Any) -> Any:
        return pb.ServerLiveResponse(live=self._registry.alive)

    async def _server_ready(self, request: Any, context: Any) -> Any:
        return pb.ServerReadyResponse(ready=self._registry.ready)

    async def _server_metadata(self, request: Any, context: Any) -> Any:
        return pb.ServerMetadataResponse(**server_metadata())

    async def _model_infer(self, request: Any, context: Any) -> Any:
        headers = call_headers(context, self._key)
        stats = RequestStats.begin(request_id(headers.get(ID_HEADER) or request.id), headers)
        try:
            model = self._model(request.model_name, request.model_version)
            dialect = dialect_on(WireFormat.V2, model)
            return await model_infer(model.pool, dialect, InferMessage(request), stats)
        finally:
            context.set_trailing_metadata(tuple(stats.headers().items()))

    async def _model_ready(self, request: Any, context: Any) -> Any:
        return pb.ModelReadyResponse(ready=self._model(request.name, request.version).pool.ready)

    async def _model_metadata(self, request: Any, context: Any) -> Any:
        """The message's tensors have no room for parameters."""
        schema = published_schema(self._model(request.name, request.version)) or ModelSchema()
        return pb.ModelMetadataResponse(
            name=request.name,
            versions=[each.source.version for each in self._registry.versions(request.name)],
            inputs=without_parameters(schema.inputs),
            outputs=without_parameters(schema.outputs),
        )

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
            admit(pool, request, message.size())
            return await infer(pool, request, partial(dialect.decode_grpc, message))
    except RequestError as error:
        raise GrpcError(error) from None
