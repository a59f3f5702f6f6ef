"""Every HTTP route of the built-in server.

To add a route, write an async function like `ping`, add `Route(GET, "/path", respond(function))`
to `ROUTES`, and describe it in openapi.yaml.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from enum import Enum, auto
from importlib.metadata import version as installed_version
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from surehand.classic import replies
from surehand.classic.requests import query_fields
from surehand.core.errors import InvalidInput, NotFound, NotReady, RequestError, quote
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.messages import (
    HttpResponse,
    as_request_error,
    dump_json,
    error_response,
)
from surehand.core.schema.model_schema import ModelSchema
from surehand.core.telemetry import ID_HEADER, RequestStats, request_id
from surehand.server import docs_page, openapi, torchserve_metrics, vertex, wrapper_routes
from surehand.server.compatible import (
    embeddings,
    generation,
    model_list,
    rerank,
    transcriptions,
    unserved,
)
from surehand.server.compatible.errors import openai_error_response
from surehand.server.compatible.route import TaskRoute
from surehand.server.dialects import ClassicDialect, Dialect, NativeDialect
from surehand.server.endpoint import InferenceEndpoint, headers_of
from surehand.server.management import endpoints as management
from surehand.server.management.api import no_worker
from surehand.server.metrics import count_unrouted
from surehand.server.openapi import published_schema
from surehand.server.registry import ModelRegistry, ServedModel

Resolver = Callable[[ModelRegistry, Scope], ASGIApp | None]
"""Returns the application that answers a request, or None to leave it to a later route."""

NOT_READY = NotReady("no worker has the model loaded")


class Api(Enum):
    """TorchServe has a port for each of these."""

    INFERENCE = auto()
    MANAGEMENT = auto()
    METRICS = auto()


class Route(NamedTuple):
    methods: tuple[str, ...] | None
    """None stands for every method but OPTIONS, which is what TorchServe takes."""
    path: str
    """A regular expression, in which the keys of `_PLACEHOLDERS` stand in braces."""
    resolve: Resolver
    is_public: bool = False
    """Whether it needs no API key."""
    api: Api = Api.INFERENCE
    writes: bool = False
    """Whether it changes which models are served."""


_PLACEHOLDERS = {
    "name": "(?P<name>[^/]*)",
    "bare_name": "(?P<name>[^/:]*)",  # It ends at a colon, such as the one in NAME:predict.
    "version": "(?P<version>[^/]*)",
    "rest": "(?P<rest>.+)",
}


@dataclass(frozen=True)
class Inference:
    """Resolves an inference route, for the models of one dialect."""

    dialect: type[Dialect]
    wire_format: WireFormat
    explains: bool | None = None
    """Whether a classic handler is asked to explain. None on routes that do not tell it."""

    def __call__(self, registry: ModelRegistry, scope: Scope) -> ASGIApp | None:
        if self.dialect not in registry.dialects:
            return None
        parameters = scope["path_params"]
        name = parameters["name"] if "name" in parameters else _name_in_query(registry, scope)
        version = parameters.get("version")
        if version and self.wire_format is WireFormat.V2:
            version = registry.v2_version(name, version)
        model = registry.find(name, version)
        known = model or registry.find(name)
        if (type(known.dialect) if known else registry.default_dialect) is not self.dialect:
            return None
        model = model or registry.get(name, version, self.dialect)
        dialect = wrapper_routes.dialect_on(self.wire_format, model)
        totals = torchserve_metrics.count_request(model.source, bool(version))
        if model.pool.size == 0 and model.source.classic:
            error = no_worker(name, version)
            return refuse(scope, error, dialect.error_response(error))
        return InferenceEndpoint(
            model.pool, dialect, self.wire_format, self.explains, totals=totals
        )


def _name_in_query(registry: ModelRegistry, scope: Scope) -> str:
    """TorchServe's /invocations takes `?model_name=`, which a server of one model does not need."""
    name = dict(reversed(query_fields(scope["query_string"]))).get("model_name")
    if not name and len(registry.names) == 1:
        return registry.names[0]
    if name is None:
        missing = InvalidInput("Parameter model_name is required.")
        raise replies.TorchServeError(replies.torchserve_error_response(missing))
    return name


def respond(function: Callable[[ModelRegistry, Request], Awaitable[HttpResponse]]) -> Resolver:
    """Resolve a route to an async function that returns a response or raises `RequestError`.

    Nothing limits a body that the function reads. `InferenceEndpoint` has those limits.
    """

    async def application(
        registry: ModelRegistry, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            response = to_starlette(await function(registry, Request(scope, receive)))
        except Exception as error:
            response = refuse(scope, as_request_error(error))
        await response(scope, receive, send)

    return lambda registry, _: functools.partial(application, registry)


def manage(
    methods: tuple[str, ...],
    path: str,
    function: Callable[[ModelRegistry, Request], Awaitable[HttpResponse]],
) -> Route:
    writes = methods != GET and function is not management.repository_index
    return Route(methods, path, respond(function), api=Api.MANAGEMENT, writes=writes)


def not_served(advice: str) -> Resolver:
    """Resolve a route to a 404 in OpenAI's body. A server of classic handlers has TorchServe's."""

    def resolve(registry: ModelRegistry, scope: Scope) -> ASGIApp | None:
        if registry.default_dialect is ClassicDialect:
            return None
        error = NotFound(f"no POST route {quote(scope['path'])}. {advice}")
        return refuse(scope, error, openai_error_response(error))

    return resolve


def as_kserve(function: Callable[[ModelRegistry, Request], Awaitable[HttpResponse]]) -> Resolver:
    """Like `respond`, but as on KServe's own server, HEAD or a slash at the end is a 404."""

    async def checked(registry: ModelRegistry, request: Request) -> HttpResponse:
        if request.method == "HEAD" or request.scope["path"][1:].endswith("/"):
            raise no_route(registry, request.scope)
        return await function(registry, request)

    return respond(checked)


def vertex_predict(registry: ModelRegistry, scope: Scope) -> ASGIApp | None:
    if vertex.is_own_route(scope["path"], registry.names):
        return None
    return native(PREDICTIONS)(registry, scope) or classic(V1, explains=False)(registry, scope)


async def ping(registry: ModelRegistry, request: Request) -> HttpResponse:
    if not registry.ready:
        return error_response(NOT_READY)
    return replies.json_response({"status": "Healthy"})


async def status(registry: ModelRegistry, request: Request) -> HttpResponse:
    return HttpResponse(dump_json({"status": "alive" if registry.alive else "dead"}))


async def server_live(registry: ModelRegistry, request: Request) -> HttpResponse:
    return HttpResponse(b'{"live":true}') if registry.alive else error_response(NOT_READY)


async def server_ready(registry: ModelRegistry, request: Request) -> HttpResponse:
    return HttpResponse(b'{"ready":true}') if registry.ready else error_response(NOT_READY)


async def describe_server(registry: ModelRegistry, request: Request) -> HttpResponse:
    return HttpResponse(dump_json(server_metadata()))


async def model_names(registry: ModelRegistry, request: Request) -> HttpResponse:
    return HttpResponse(dump_json({"models": registry.names}))


async def model_ready(registry: ModelRegistry, request: Request) -> HttpResponse:
    name = request.path_params["name"]
    if model := registry.find(name):
        return readiness(name, model.pool.ready)
    raise wrapper_routes.unknown_model(registry, name) or no_route(registry, request.scope)


async def version_ready(registry: ModelRegistry, request: Request) -> HttpResponse:
    model = _named_version(registry, request)
    return readiness(model.source.name, model.pool.ready)


async def model_metadata(registry: ModelRegistry, request: Request) -> HttpResponse:
    name = request.path_params["name"]
    if "version" not in request.path_params:
        if not (model := registry.find(name)):
            raise no_route(registry, request.scope)
        return metadata(name, None, published_schema(model))
    model = _named_version(registry, request)
    versions = [each.source.version for each in registry.versions(name)]
    return metadata(name, versions, published_schema(model))


async def openapi_document(registry: ModelRegistry, request: Request) -> HttpResponse:
    return HttpResponse(dump_json(openapi.document(registry.models.values())))


def _named_version(registry: ModelRegistry, request: Request) -> ServedModel:
    name, version = request.path_params["name"], request.path_params["version"]
    return registry.get(name, registry.v2_version(name, version), NativeDialect)


def readiness(name: str, is_ready: bool) -> HttpResponse:
    if not is_ready:
        return error_response(NOT_READY)
    return HttpResponse(dump_json({"name": name, "ready": True}))


@functools.cache
def server_metadata() -> dict[str, Any]:
    """The name and version are those that any other KServe runtime gives."""
    extensions = ["binary_tensor_data", "parameters"]
    return {"name": "kserve", "version": installed_version("kserve"), "extensions": extensions}


def metadata(
    name: str, versions: list[str] | None, schema: ModelSchema | None = None
) -> HttpResponse:
    """Describe a model as KServe's library does, with its JSON Schemas added."""
    document = {"name": name, "versions": versions, "platform": "", "inputs": [], "outputs": []}
    if schema:
        tensors = {"inputs": schema.inputs, "outputs": schema.outputs}
        return HttpResponse(dump_json({**document, **tensors, "schema": schema.json_schemas()}))
    return HttpResponse(dump_json(document))


GET, POST, PUT, DELETE, ANY = ("GET", "HEAD"), ("POST",), ("PUT",), ("DELETE",), None
PREDICTIONS, V1, V2 = (
    WireFormat.PREDICTIONS,
    WireFormat.V1,
    WireFormat.V2,
)
OPENAI = "(/openai)?/v1"
native = functools.partial(Inference, NativeDialect)
classic = functools.partial(Inference, ClassicDialect)

# Routes are tried in order. An inference route passes a request on to the next if the model has
# the other dialect. Slashes at the end of a path are ignored.
ROUTES = [
    # Probes and metrics. Vertex AI's may have any path, even one of those below.
    Route(GET, vertex.health_route(), respond(ping), is_public=True),
    Route(GET, "/ping", respond(ping), is_public=True),
    Route(POST, "/ping", respond(ping)),
    Route(GET, "", as_kserve(status), is_public=True),
    Route(GET, "/metrics", respond(torchserve_metrics.scrape), is_public=True, api=Api.METRICS),
    Route(GET, "/v1/models/{bare_name}", as_kserve(model_ready), is_public=True),
    Route(GET, "/v2/health/live", as_kserve(server_live), is_public=True),
    Route(GET, "/v2/health/ready", as_kserve(server_ready), is_public=True),
    Route(GET, "/v2/models/{name}/ready", as_kserve(model_ready), is_public=True),
    Route(
        GET, "/v2/models/{name}/versions/{version}/ready", respond(version_ready), is_public=True
    ),
    # Vertex AI's predict route, if its variable names one
    Route(POST, vertex.predict_route(), vertex_predict),
    # The 404 of KServe's TorchServe runtime. It passes every other request on.
    Route(ANY, "/v[12]/models/{bare_name}([:/].*)?", wrapper_routes.refuse_unknown_model),
    # Inference with a Handler
    Route(POST + PUT, "/predictions/{name}", native(PREDICTIONS)),
    Route(POST + PUT, "/predictions/{name}/{version}", native(PREDICTIONS)),
    Route(POST + PUT, "/v1/models/{bare_name}:predict", native(V1)),
    Route(POST + PUT, "/v2/models/{bare_name}/infer", native(V2)),
    Route(POST + PUT, "/v2/models/{name}/versions/{version}/infer", native(V2)),
    Route(POST + PUT, "/invocations", native(PREDICTIONS)),
    Route(POST + PUT, "/models/{name}/invoke", native(PREDICTIONS)),
    # The routes of other servers' clients, on which the body names the model
    Route(POST, f"{OPENAI}/chat/completions", generation.CHAT),
    Route(POST, f"{OPENAI}/completions", generation.COMPLETIONS),
    Route(POST, f"{OPENAI}/embeddings", embeddings.EMBEDDINGS),
    Route(POST, f"{OPENAI}/audio/transcriptions", transcriptions.TRANSCRIPTIONS),
    Route(POST, f"{OPENAI}/rerank", rerank.RERANK_V1),
    Route(POST, "/v2/rerank", rerank.RERANK_V2),
    Route(POST, "/rerank", rerank.RERANK),
    Route(POST, "/embed", embeddings.EMBED),
    # Inference with a classic handler. TorchServe looks for the v1 verb anywhere after the name.
    Route(ANY, "/predictions/{name}(/{version}(/{rest})?)?", classic(PREDICTIONS, explains=False)),
    Route(ANY, "/explanations/{name}(/{version}(/{rest})?)?", classic(PREDICTIONS, explains=True)),
    Route(ANY, "/v1/models/(?=[^/]*:predict){bare_name}:[^/]*", classic(V1, explains=False)),
    Route(ANY, "/v1/models/(?=[^/]*:explain){bare_name}:[^/]*", classic(V1, explains=True)),
    Route(ANY, "/v2/models/{bare_name}(:[^/]*)?/infer", classic(V2, explains=False)),
    Route(ANY, "/v2/models/{bare_name}(:[^/]*)?/explain", classic(V2, explains=True)),
    Route(ANY, "/invocations", classic(PREDICTIONS)),
    Route(ANY, "/models/{name}/invoke", classic(PREDICTIONS)),
    Route(ANY, "/(?!models/){name}(/{version})?/predict", classic(PREDICTIONS)),
    # Metadata
    Route(GET, f"{OPENAI}/models", respond(model_list.list_models)),
    Route(GET, "/openai/v1/models/{name}", respond(model_list.describe_model)),
    Route(GET, "/v2", as_kserve(describe_server)),
    Route(GET, "/v2/models", as_kserve(model_names)),
    Route(GET, "/v2/models/{name}(/versions/{version})?", respond(model_metadata)),
    Route(GET, r"/openapi\.json", respond(openapi_document)),
    # The page holds nothing about the models. It asks for the key, and then reads /openapi.json.
    Route(GET, "/docs", respond(docs_page.page), is_public=True),
    Route(GET, f"/docs/(?P<file>{docs_page.FILE_NAMES})", respond(docs_page.file), is_public=True),
    # TorchServe's management API and KServe's repository routes. Writes need --enable-model-api.
    manage(GET, "/models", management.list_models),
    manage(GET, "/models/{name}(/{version})?", management.describe_model),
    manage(GET, "/models/{rest}", management.no_route),
    manage(POST, "/models", management.register),
    manage(PUT, "/models/{name}/{version}/set-default", management.set_default),
    manage(PUT, "/models/{name}(/{version})?", management.scale),
    manage(DELETE, "/models/{name}(/{version})?", management.unregister),
    manage(POST + PUT + DELETE, "/models(/{rest})?", management.not_allowed),
    manage(POST, "/v2/repository/index", management.repository_index),
    manage(POST, "/v2/repository/models/{name}/load", management.repository_load),
    manage(POST, "/v2/repository/models/{name}/unload", management.repository_unload),
    # Other routes of OpenAI's and Cohere's clients. They come last, and so shadow nothing.
    *(Route(POST, path, not_served(advice)) for path, advice in unserved.ADVICE.items()),
]


@functools.lru_cache(maxsize=256)
def matching_routes(method: str, path: str) -> list[tuple[Route, dict[str, str]]]:
    """Return each route that matches, in order, with the path's parameters."""
    matches = []
    for route in ROUTES:
        takes_method = method in route.methods if route.methods else method != "OPTIONS"
        pattern = route.path.format_map(_PLACEHOLDERS)
        if takes_method and (match := re.fullmatch(pattern, path.rstrip("/"), re.DOTALL)):
            found = {name: text for name, text in match.groupdict().items() if text is not None}
            matches.append((route, found))
    return matches


def no_route(registry: ModelRegistry, scope: Scope) -> RequestError:
    return registry.no_route(f"{scope['method']} route {quote(scope['path'])}")


def refuse(scope: Scope, error: RequestError, response: HttpResponse | None = None) -> Response:
    """Log, count and answer a request that reached no model."""
    stats = RequestStats(request_id(headers_of(scope).get(ID_HEADER)))
    count_unrouted(stats, error, path=quote(scope["path"]))
    return to_starlette((response or _refusal(scope, error)).with_headers(stats.headers()))


def _refusal(scope: Scope, error: RequestError) -> HttpResponse:
    """Write an error as the clients of the request's route expect it."""
    if isinstance(error, replies.TorchServeError):
        return error.response
    matches = matching_routes(scope["method"], scope["path"])
    if matches and isinstance(resolve := matches[0][0].resolve, TaskRoute):
        return resolve.error_response(error)
    is_openai = scope["path"].startswith("/openai/v1/")
    return openai_error_response(error) if is_openai else error_response(error)


def to_starlette(response: HttpResponse) -> Response:
    return Response(response.body, response.status, response.headers)
