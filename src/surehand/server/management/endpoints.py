"""The HTTP routes of the management API."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable

from starlette.requests import Request

from surehand.classic import replies
from surehand.core.errors import NotFound, RequestError, SetupError, not_loaded, quote
from surehand.core.logs import logger
from surehand.core.protocol.messages import HttpResponse, dump_json
from surehand.server.dialects import NativeDialect
from surehand.server.management import describing
from surehand.server.management.api import ModelApi, Status, refusal
from surehand.server.management.parameters import integer, query_of, register_request
from surehand.server.registry import ModelRegistry

MODEL_API = "surehand.model_api"
"""The key in an ASGI scope for the `ModelApi`, or for the reason why the request may not use it."""

_Endpoint = Callable[[ModelRegistry, Request], Awaitable[HttpResponse]]


async def list_models(registry: ModelRegistry, request: Request) -> HttpResponse:
    query = query_of(request)
    limit, token = integer(query.get("limit"), -1), integer(query.get("next_page_token"), 0)
    return replies.json_response(describing.list_models(registry, limit, token))


async def describe_model(registry: ModelRegistry, request: Request) -> HttpResponse:
    name, version = request.path_params["name"], request.path_params.get("version")
    is_customized = query_of(request).get("customized", "").lower() == "true"
    try:
        scope = request.scope if is_customized else None
        return replies.json_response(await describing.describe(registry, name, version, scope))
    except RequestError as error:
        # These routes are TorchServe's, so their errors are too, whatever the model's dialect.
        return replies.torchserve_error_response(error)


async def no_route(registry: ModelRegistry, request: Request) -> HttpResponse:
    return replies.no_route().response


async def not_allowed(registry: ModelRegistry, request: Request) -> HttpResponse:
    is_deep = request.url.path.rstrip("/").count("/") > 3
    is_on = isinstance(request.scope[MODEL_API], ModelApi)
    return replies.no_route().response if is_deep and is_on else replies.read_only()


def _writes(call: Callable[[ModelApi, Request], Awaitable[Status]]) -> _Endpoint:
    @functools.wraps(call)
    async def endpoint(_: ModelRegistry, request: Request) -> HttpResponse:
        api = request.scope[MODEL_API]
        if api is None:
            return replies.read_only()
        if isinstance(api, RequestError):
            raise refusal(api.status, str(api), "MethodNotAllowedException")
        status = await call(api, request)
        return replies.json_response({"status": status.text}, status.code)

    return endpoint


@_writes
async def register(api: ModelApi, request: Request) -> Status:
    return await api.register(await register_request(request))


@_writes
async def scale(api: ModelApi, request: Request) -> Status:
    query = query_of(request)
    version = request.path_params.get("version", query.get("model_version"))
    least = integer(query.get("min_worker"), 1)
    most = integer(query.get("max_worker"), least)
    is_synchronous = query.get("synchronous", "").lower() == "true"
    return await api.scale(request.path_params["name"], version, least, most, is_synchronous)


@_writes
async def set_default(api: ModelApi, request: Request) -> Status:
    return await api.set_default(request.path_params["name"], request.path_params["version"])


@_writes
async def unregister(api: ModelApi, request: Request) -> Status:
    return await api.unregister(request.path_params["name"], request.path_params.get("version"))


async def repository_load(registry: ModelRegistry, request: Request) -> HttpResponse:
    name = request.path_params["name"]
    await load_by_name(registry, _api_for_kserve(registry, request), name)
    return HttpResponse(dump_json({"name": name, "load": True}))


async def repository_unload(registry: ModelRegistry, request: Request) -> HttpResponse:
    api, name = _api_for_kserve(registry, request), request.path_params["name"]
    registry.get(name, None, NativeDialect)
    await api.unregister_all(name)
    return HttpResponse(dump_json({"name": name, "unload": True}))


async def repository_index(registry: ModelRegistry, request: Request) -> HttpResponse:
    try:
        stored = await _api_for_kserve(registry, request).stored_versions()
    except SetupError as error:
        raise not_loaded(error, False) from None
    states = {(each.name, each.version): False for each in stored}
    for model in registry.models.values():
        states[model.source.name, model.source.version] = model.pool.ready
    index = [
        {"name": name, "version": version, "state": "READY" if is_ready else "UNAVAILABLE"}
        for (name, version), is_ready in sorted(states.items())
    ]
    return HttpResponse(dump_json(index))


async def load_by_name(registry: ModelRegistry, api: ModelApi, name: str) -> None:
    """KServe's load, for HTTP and gRPC."""
    try:
        is_found = await api.load_from_store(name)
    except SetupError as error:
        logger.error("%s did not load. %s", quote(name), error)
        raise not_loaded(error, False) from None
    if not is_found:
        raise NotFound(f"the store has no archive of a model named {quote(name)}. Copy it there")


def _api_for_kserve(registry: ModelRegistry, request: Request) -> ModelApi:
    api = request.scope[MODEL_API]
    if isinstance(api, ModelApi):
        return api
    raise api or registry.no_route(f"{request.method} route {quote(request.scope['path'])}")
