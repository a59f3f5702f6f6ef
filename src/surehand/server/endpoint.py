"""The inference routes. KServe's own parse by content type, and lack 413, 429 and 504."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import QueryParams
from starlette.routing import Route as HttpRoute
from starlette.types import Receive, Scope, Send

from surehand.core.errors import CallerLeft, RequestError
from surehand.core.protocol import routes
from surehand.core.protocol.compression import inflate
from surehand.core.protocol.limits import check_body_size
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part, error_response
from surehand.core.protocol.routes import HttpRequest, Route
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.telemetry.request_stats import ID_HEADER, RequestStats, request_id
from surehand.server.asgi import headers_of, send_response
from surehand.server.forms import read_form
from surehand.server.visit import Visit
from surehand.workers.pool import WorkerPool

# One thread, since a body counts against the queue only once it is inflated.
_INFLATER = ThreadPoolExecutor(1, "inflate")
_METHODS = ["POST", "PUT"]
_PATHS = {
    Route.PREDICTIONS: "/predictions/{}",
    Route.V1: "/v1/models/{}:predict",
    Route.V2: "/v2/models/{}/infer",
}
_PATTERNS = {
    Route.PREDICTIONS: re.compile("/predictions/([^/]+)(?:/([^/]+))?/?"),
    Route.V1: re.compile("/v1/models/([^/]+):predict()/?"),
    Route.V2: re.compile("/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/?"),
}


def match_route(method: str, path: str) -> tuple[Route, str, str | None] | None:
    """The inference route, the model's name and any version, if this is a call to one."""
    for route, pattern in _PATTERNS.items():
        if method in _METHODS and (match := pattern.fullmatch(path)):
            return route, match[1], match[2] or None
    return None


def add_inference_routes(app: Starlette, pool: WorkerPool) -> None:
    """Call this before KServe adds its routes: the earlier one wins."""
    for route, path in _PATHS.items():
        endpoint = Inference(pool, route)
        app.router.routes.append(HttpRoute(path.format(pool.name), endpoint, methods=_METHODS))


def trace_of(headers: Mapping[str, str]) -> RequestStats:
    return RequestStats(request_id(headers.get(ID_HEADER)))


class Passage:
    """An ASGI application that takes a request through a pool. A subclass gives the wire format."""

    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool

    def stats(self, headers: Mapping[str, str]) -> RequestStats:
        return trace_of(headers)

    def encoding(self, headers: dict[str, str]) -> str:
        return headers.pop("content-encoding", "")

    def decode(
        self,
        scope: Scope,
        headers: dict[str, str],
        body: bytes,
        stats: RequestStats,
        model: ModelMetadata,
    ) -> DecodedRequest[HttpResponse]:
        raise NotImplementedError

    def refusal(self, error: RequestError) -> HttpResponse:
        return error_response(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = headers_of(scope)
        stats, has_begun = self.stats(headers), False
        try:
            with self._pool.visit(stats) as visit:
                response = await self._answer(scope, headers, receive, visit)
                has_begun = True
                # Inside the visit, so that an unread answer stays in the queue until its deadline.
                visit.hold_answer(len(response.body))
                await send_response(response.with_headers(stats.headers()), send)
        except RequestError as error:
            if not has_begun:
                await send_response(self.refusal(error).with_headers(stats.headers()), send)

    async def _answer(
        self, scope: Scope, headers: dict[str, str], receive: Receive, visit: Visit
    ) -> HttpResponse:
        pool, declared = self._pool, int(headers.get("content-length", 0))
        check_body_size(declared, pool.settings)
        pool.check_room()
        visit.expect_bytes(declared)
        body = await self._read_body(receive, visit)
        if encoding := self.encoding(headers):
            loop = asyncio.get_running_loop()
            body = await loop.run_in_executor(_INFLATER, inflate, body, encoding, pool.settings)
            visit.hold_bytes(len(body) - visit.bytes)
        visit.end_with(receive)  # After the body, only a disconnect comes.
        return await pool.answer(visit, partial(self.decode, scope, headers, body, visit.stats))

    async def _read_body(self, receive: Receive, visit: Visit) -> bytes:
        pieces, has_more = [], True
        while has_more:
            message = await receive()
            if message["type"] != "http.request":
                raise CallerLeft
            piece, has_more = message.get("body", b""), message.get("more_body", False)
            check_body_size(visit.bytes + len(piece), self._pool.settings)
            visit.hold_bytes(len(piece))
            pieces.append(piece)
        return b"".join(pieces)


class Inference(Passage):
    """One route of one of surehand's own models."""

    def __init__(self, pool: WorkerPool, route: Route) -> None:
        super().__init__(pool)
        self._route = route

    def decode(
        self,
        scope: Scope,
        headers: dict[str, str],
        body: bytes,
        stats: RequestStats,
        model: ModelMetadata,
    ) -> DecodedRequest[HttpResponse]:
        if scope["query_string"]:
            routes.check_no_parameter_among(QueryParams(scope["query_string"]), model)
        part = Part(body, headers.get("content-type", ""))
        return routes.decode(HttpRequest(self._route, read_form(part) or part, headers), model)
