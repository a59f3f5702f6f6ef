"""`KServeModel`, for people who run `kserve.ModelServer`."""

from __future__ import annotations

import asyncio
import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import kserve
from kserve.model_server import app as kserve_app
from starlette import routing
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.errors import NotReady, RequestError, SetupError
from surehand.core.logs import log_to_stderr
from surehand.core.model_config import config_from_arguments
from surehand.core.paths import real_path
from surehand.core.protocol import decoding
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.headers import join_headers
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part, error_response
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.model_schema import ModelSchema, without_parameters
from surehand.core.telemetry import RequestStats
from surehand.handler import Handler
from surehand.server.dialects import NativeDialect
from surehand.server.endpoint import InferenceEndpoint, infer
from surehand.server.grpc_codec import GrpcError, InferMessage
from surehand.server.grpc_server import model_infer
from surehand.server.metrics import PrometheusMetrics, export_gauges
from surehand.server.routes import ROUTES, Inference, metadata, readiness, to_starlette
from surehand.torchserve_files.defaults import MODEL_VERSION
from surehand.workers.launch import on_thread
from surehand.workers.pool import WorkerPool

_KSERVE_HOOKS = ("preprocess", "validate", "predict", "postprocess")
_LIVENESS_PATHS = ("/", "/v2/health/live")
_DIALECT = NativeDialect()
_V2_VERSIONS = (MODEL_VERSION, MODEL_VERSION.removesuffix(".0"))


@dataclass(frozen=True)
class _HandlerClass:
    """A `ModelSpec` takes a function that returns the class. Unlike a lambda, this one pickles."""

    handler: type[Handler]

    def __call__(self) -> type[Handler]:
        return self.handler


class KServeModel(kserve.Model):  # type: ignore[misc]
    """Loads `handler` once in each process that serves it, and runs it on one thread there.

    `config` is a `model-config.yaml`. `options` and `settings` override its two sections.
    """

    def __init__(
        self,
        name: str,
        handler: type[Handler],
        model_dir: str | os.PathLike[str] = ".",
        *,
        config: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        if not (isinstance(handler, type) and issubclass(handler, Handler)):
            raise TypeError("KServeModel takes a subclass of surehand.Handler, not an instance.")
        if not Path(model_dir).is_dir():
            raise SetupError(f"There is no folder at {model_dir}. Check model_dir.")
        chosen = config_from_arguments(config, options, settings, "KServeModel")
        self._spec = ModelSpec(_HandlerClass(handler), real_path(Path(model_dir)), chosen)
        self._children = 0
        super().__init__(name)
        self._pool = self._make_pool(name, slot=0)
        # kserve registers only a model that is ready at the start. `healthy` gives the real state.
        self.ready = True
        self.engine = True

    def _make_pool(self, name: str, slot: int) -> WorkerPool:
        self._loader = Loader(self._spec, slot)
        one_thread = self._spec.config.with_settings({"workers": 1}).settings
        launch, metrics = on_thread(self._loader), PrometheusMetrics(name)
        return WorkerPool(name, launch, one_thread, metrics, waits_for_load=True)

    def start(self) -> None:
        log_to_stderr(self._pool.settings.log_format, self._pool.settings.log_level)
        export_gauges(self._pool)
        kserve_app.add_exception_handler(GrpcError, _send_as_http)
        kserve_app.router.routes += [_NotLive(path, self.__is_broken) for path in _LIVENESS_PATHS]
        _add_version_routes(self)
        # A subclass that overrides kserve's hooks needs kserve's own routes, which call them.
        if not _overrides(self, _KSERVE_HOOKS):
            _add_inference_routes(self._pool)

    def load(self) -> bool:
        """Do nothing, since kserve calls this on the event loop whenever a model is not healthy."""
        return True

    async def healthy(self) -> bool:
        self._pool.start()
        return self._pool.ready and not self.__is_broken()

    async def predict(self, payload: Any, headers: dict[str, str] | None = None) -> Any:
        """Answer a request that kserve has decoded itself."""
        headers = join_headers((headers or {}).items())
        stats = RequestStats.begin(_DIALECT.request_id(headers), headers)
        if isinstance(payload, kserve.InferRequest):
            # The parameters travel beside the message, which has no field for a float.
            parameters, payload.parameters = payload.parameters or {}, None
            message = InferMessage(payload.to_grpc(), parameters)
            response = await model_infer(self._pool, _DIALECT, message, stats)
            return response if payload.from_grpc else kserve.InferResponse.from_grpc(response)

        def decode(model: ModelMetadata) -> DecodedRequest[HttpResponse]:
            if isinstance(payload, bytes):
                request = decoding.HttpRequest(WireFormat.V1, Part(payload))
                return decoding.decode(request, model)
            return decoding.from_v1_or_v2(payload, model)

        try:
            with self._pool.open_request(stats) as request:
                self._pool.check_capacity()
                return json.loads((await infer(self._pool, request, decode)).body)
        except RequestError as error:
            raise GrpcError(error) from None

    def get_input_types(self) -> list[dict[str, Any]]:
        return without_parameters((_schema_of(self) or ModelSchema()).inputs)

    def get_output_types(self) -> list[dict[str, Any]]:
        return without_parameters((_schema_of(self) or ModelSchema()).outputs)

    def __is_broken(self) -> bool:
        return self._pool.ready and self._loader.engine().watchdog.is_cuda_broken

    async def start_engine(self) -> None:
        # With several workers, kserve spawns them in this turn of the loop. This process then
        # serves only gRPC, so it loads only if a gRPC caller comes.
        await asyncio.sleep(0)
        if not self._children:
            self._pool.start()

    def __getstate__(self) -> dict[str, Any]:
        is_for_child = get_spawning_popen() is not None
        state = {key: value for key, value in vars(self).items() if key not in ("_pool", "_loader")}
        state.update(_children=0, _slot_as_child=self._children if is_for_child else None)
        self._children += is_for_child
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        slot = state.pop("_slot_as_child")
        self.__dict__.update(state)
        self._pool = self._make_pool(self.name, slot or 0)
        if slot is not None:
            # kserve calls nothing on the model in a child process, so it loads as it is unpickled.
            self.start()
            threading.Thread(target=self._load_early, daemon=True).start()

    def _load_early(self) -> None:
        with suppress(SetupError):  # The pool gets the same error, and reports it.
            self._loader.engine()


class _NotLive(routing.Route):
    """Takes over a liveness route once the CUDA context is broken, as only a restart cures that."""

    def __init__(self, path: str, is_broken: Callable[[], bool]) -> None:
        error = NotReady("the CUDA context is broken. Restart the server")
        super().__init__(path, lambda _: to_starlette(error_response(error)))
        self._is_broken = is_broken

    def matches(self, scope: Scope) -> tuple[routing.Match, Scope]:
        match, child_scope = super().matches(scope)
        is_taken = match is routing.Match.FULL and self._is_broken()
        return (match, child_scope) if is_taken else (routing.Match.NONE, {})


def _overrides(model: KServeModel, names: tuple[str, ...]) -> bool:
    return any(getattr(type(model), name) is not getattr(KServeModel, name) for name in names)


def _schema_of(model: KServeModel) -> ModelSchema | None:
    """A subclass's own hooks may take and answer something other than the handler does."""
    info = model._pool.info
    return info.schema if info and not _overrides(model, _KSERVE_HOOKS) else None


def _add_inference_routes(pool: WorkerPool) -> None:
    """kserve's own routes parse by content type, and have no 413, 429 or 504.

    These are added before kserve adds those, and the earlier route wins.
    """
    for methods, path, resolve, *_ in ROUTES:
        if not isinstance(resolve, Inference) or resolve.dialect is not NativeDialect:
            continue
        if "name}" not in path:  # The server's first model would answer for all the others.
            continue
        endpoint = InferenceEndpoint(pool, _DIALECT, resolve.wire_format)
        versions = _V2_VERSIONS if resolve.wire_format is WireFormat.V2 else [MODEL_VERSION]
        for own_path in dict.fromkeys(
            path.format(name=pool.name, bare_name=pool.name, version=each) for each in versions
        ):
            kserve_app.router.routes.append(routing.Route(own_path, endpoint, methods=methods))


def _add_version_routes(model: KServeModel) -> None:
    """kserve's own routes answer 501 to any request that names a version."""

    async def describe(request: Request) -> Response:
        version = request.path_params["version"]
        if version not in _V2_VERSIONS:
            return to_starlette(
                error_response(_DIALECT.no_model(model.name, version, [model.name]))
            )
        if request.url.path.endswith("/ready"):
            return to_starlette(readiness(model.name, await model.healthy()))
        return to_starlette(metadata(model.name, [MODEL_VERSION], _schema_of(model)))

    async def describe_default(request: Request) -> Response:
        return to_starlette(metadata(model.name, None, _schema_of(model)))

    # kserve's own route would drop the JSON Schemas, but it calls a subclass's methods.
    if not _overrides(model, ("get_input_types", "get_output_types")):
        kserve_app.router.routes.append(routing.Route(f"/v2/models/{model.name}", describe_default))
    path = f"/v2/models/{model.name}/versions/{{version}}"
    kserve_app.router.routes += [routing.Route(path + end, describe) for end in ("", "/ready")]


async def _send_as_http(_: object, error: GrpcError) -> Any:
    return to_starlette(error_response(error.error))
