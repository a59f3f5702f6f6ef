"""The server's ASGI application, which checks the key and picks a route."""

from __future__ import annotations

from starlette.types import ASGIApp, Receive, Scope, Send

from surehand.classic import replies
from surehand.core.errors import QueueFull, RequestError
from surehand.server.endpoint import headers_of
from surehand.server.management.api import ModelApi
from surehand.server.management.endpoints import MODEL_API
from surehand.server.options import ServerOptions
from surehand.server.registry import ModelRegistry
from surehand.server.routes import Api, matching_routes, no_route, refuse


class Router:
    def __init__(
        self,
        registry: ModelRegistry,
        api: ModelApi | None,
        options: ServerOptions,
        max_requests: int,
    ) -> None:
        """`max_requests` keeps some connections free for the probes, which it does not limit."""
        self._registry = registry
        self._api = api
        self._key = options.key
        self._max_requests = max_requests
        self._open_requests = 0
        listeners = {Api.MANAGEMENT: options.management, Api.METRICS: options.metrics}
        self._api_by_port = {
            each.getsockname()[1]: kind for kind, each in listeners.items() if each
        }
        """The ports that serve one API alone. The main port serves all three."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            application = self._resolve(scope)
        except RequestError as error:
            application = refuse(scope, error)
        self._open_requests += 1
        try:
            await application(scope, receive, send)
        except RequestError as error:
            await refuse(scope, error)(scope, receive, send)
        finally:
            self._open_requests -= 1

    def _resolve(self, scope: Scope) -> ASGIApp:
        matches = matching_routes(scope["method"], scope["path"])
        if only := self._api_by_port.get(scope["server"][1]):
            matches = [match for match in matches if match[0].api is only]
        is_public = bool(matches) and matches[0][0].is_public
        if self._key and not is_public:
            self._key.check(headers_of(scope))
            scope["headers"] = self._key.redact(scope["headers"])
        if self._open_requests >= self._max_requests and not is_public:
            raise QueueFull(f"{self._max_requests:,} requests are open already. Try again later")
        for route, parameters in matches:
            scope["path_params"] = dict(parameters)
            if route.api is Api.MANAGEMENT:
                refusal = self._api and route.writes and self._why_no_writes(scope, only)
                scope[MODEL_API] = refusal or self._api
            if application := route.resolve(self._registry, scope):
                return application
        raise replies.no_route() if only else no_route(self._registry, scope)

    def _why_no_writes(self, scope: Scope, only: Api | None) -> RequestError | None:
        for port, kind in self._api_by_port.items():
            if kind is Api.MANAGEMENT and only is not kind:
                return RequestError(
                    f"Models are changed on the management port, {port}.",
                    status=405,
                    code="forbidden",
                )
        # Any web page can make a browser send a POST to loopback, though not with the key.
        if not self._key and "origin" in headers_of(scope):
            return RequestError(
                "A web page can change models only with an API key.", status=403, code="forbidden"
            )
        return None
