"""The front's HTTP side: the key, the inference routes, and KServe's application for the rest."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import uvicorn
import yaml
from kserve import errors as kserve_errors
from kserve.model_server import app
from kserve.protocol.rest.server import RESTServer
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from surehand.classic import replies
from surehand.core.errors import NotReady, RequestError, quote
from surehand.core.protocol.messages import error_response
from surehand.server import endpoint, management
from surehand.server.asgi import headers_of, to_http
from surehand.server.auth import ApiKey
from surehand.server.classic_rest import classic_route
from surehand.server.connection import Connection
from surehand.server.metrics import NO_MODEL
from surehand.server.registry import ModelRegistry

_HEALTHY = replies.document({"status": "Healthy"})
_OPEN_PATHS = re.compile(
    r"/(|ping|metrics|v2/health/(live|ready)|v2/models/[^/]+/ready|v1/models/[^/:]+)/?"
)


def http_server(
    registry: ModelRegistry, plane: Any, extension: Any, key: ApiKey | None
) -> uvicorn.Server:
    async def not_found(request: Request, *_: object) -> Response:
        what = f"{request.method} route {quote(request.url.path)}"
        error = replies.no_route() if registry.is_all_classic else registry.no_such(what)
        return _refuse(request.scope, error)

    async def not_ready(*_: object) -> Response:
        return to_http(error_response(NotReady("no worker has the model loaded")))

    async def ping(_: Request) -> Response:
        return to_http(_HEALTHY) if registry.ready else await not_ready()

    async def models(request: Request) -> Response:
        return to_http(await management.answer(registry, request))

    for path in ("/ping", "/ping/"):
        app.add_route(path, ping, methods=["GET", "POST"])
    for path in ("/models", "/models/{rest:path}"):
        app.add_route(path, models, methods=["GET", "POST", "PUT", "DELETE"])
    # KServe's unload needs no credentials and cannot be undone. Its other POST route explains.
    app.add_route("/{path:path}", not_found, methods=["POST"])
    server = RESTServer("kserve.model_server:app", plane, extension, 0)
    server.create_application()
    app.openapi = lambda: yaml.safe_load(Path(__file__).with_name("openapi.yaml").read_bytes())
    for missing in (404, 405, kserve_errors.ModelNotFound):
        app.add_exception_handler(missing, not_found)
    for unready in ("ModelNotReady", "ServerNotReady", "ServerNotLive"):
        app.add_exception_handler(getattr(kserve_errors, unready), not_ready)
    config = server.config
    config.app, config.http, config.ws = _Door(registry, key), Connection, "none"
    config.access_log = config.proxy_headers = False
    return _Uvicorn(config)


def _refuse(scope: Scope, error: RequestError) -> Response:
    stats = endpoint.trace_of(headers_of(scope))
    stats.end(NO_MODEL.model, error, NO_MODEL.measure, path=quote(scope["path"]))
    response = error.response if isinstance(error, replies.Answered) else error_response(error)
    return to_http(response.with_headers(stats.headers()))


class _Door:
    def __init__(self, registry: ModelRegistry, key: ApiKey | None) -> None:
        self._registry = registry
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chosen = self._choose(scope) if scope["type"] == "http" else None
        await (chosen or app)(scope, receive, send)

    def _choose(self, scope: Scope) -> ASGIApp | None:
        method, path = scope["method"], scope["path"]
        if method in ("GET", "HEAD") and _OPEN_PATHS.fullmatch(path):
            return None
        try:
            if self._key:
                self._key.check(headers_of(scope))
                scope["headers"] = self._key.erased_from(scope["headers"])
            if self._registry.has_classic and (classic := classic_route(self._registry, scope)):
                return classic
            if found := endpoint.match_route(method, path):
                route, name, version = found
                pool = self._registry.pool(name, version)
                return (
                    None if self._registry.source(pool).classic else endpoint.Inference(pool, route)
                )
        except RequestError as error:
            return _refuse(scope, error)
        return None


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command line owns the signals, because gRPC and the workers must stop too."""
        yield
