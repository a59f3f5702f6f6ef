"""The inference routes. KServe's own parse by content type, and lack 413, 429 and 504."""

from __future__ import annotations

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse
from starlette.routing import Route as HttpRoute
from starlette.types import Receive, Scope, Send

from surehand.errors import CallerLeft, RequestError
from surehand.protocol import routes
from surehand.protocol.compression import inflate
from surehand.protocol.limits import check_body_size
from surehand.protocol.messages import Call, Part, Response, error_response
from surehand.protocol.routes import Request, Route
from surehand.protocol.v2 import Endpoint
from surehand.server.forms import read_form
from surehand.server.pool import Pool
from surehand.server.visit import Visit
from surehand.telemetry.trace import ID_HEADER, Trace, request_id

# One thread, since a body counts against the queue only once it is inflated.
_INFLATER = ThreadPoolExecutor(1, "inflate")
_PIECE_BYTES = 1 << 18
_METHODS = ["POST", "PUT"]
_PATHS = {
    Route.PREDICTIONS: "/predictions/{}",
    Route.V1: "/v1/models/{}:predict",
    Route.V2: "/v2/models/{}/infer",
}
_PATTERNS = {route: re.compile(path.format("([^/]+)") + "/?") for route, path in _PATHS.items()}


def match_route(method: str, path: str) -> tuple[Route, str] | None:
    """The inference route and the model's name, if this is a call to one."""
    for route, pattern in _PATTERNS.items():
        if method in _METHODS and (match := pattern.fullmatch(path)):
            return route, match[1]
    return None


def add_inference_routes(app: Starlette, pool: Pool) -> None:
    """Call this before KServe adds its routes: the earlier one wins."""
    for route, path in _PATHS.items():
        endpoint = Inference(pool, route)
        app.router.routes.append(HttpRoute(path.format(pool.name), endpoint, methods=_METHODS))


def trace_of(request: HttpRequest) -> Trace:
    return Trace(request_id(request.headers.get(ID_HEADER)))


def to_http(response: Response) -> HttpResponse:
    return HttpResponse(response.body, response.status, response.headers)


class Inference:
    """The ASGI application for one route of one model."""

    def __init__(self, pool: Pool, route: Route) -> None:
        self._pool = pool
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive)
        trace, has_begun = trace_of(request), False
        try:
            with self._pool.visit(trace) as visit:
                response = await _answer(self._pool, self._route, request, visit)
                has_begun = True
                await _send(response.with_headers(trace.headers()), send, visit)
        except RequestError as error:
            if not has_begun:
                await to_http(error_response(error).with_headers(trace.headers()))(
                    scope, receive, send
                )


async def _send(response: Response, send: Send, visit: Visit) -> None:
    """In pieces, so that an unread answer stays in the queue, and ends at its deadline."""
    body, headers = response.body, to_http(response).raw_headers
    visit.hold_answer(len(body))
    await send({"type": "http.response.start", "status": response.status, "headers": headers})
    for start in range(0, len(body), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        piece = {"body": body[start:end], "more_body": end < len(body)}
        await send({"type": "http.response.body", **piece})


async def _answer(pool: Pool, route: Route, request: HttpRequest, visit: Visit) -> Response:
    headers = dict(request.headers)
    declared = int(headers.get("content-length", 0))
    check_body_size(declared, pool.settings)
    pool.check_room()
    visit.expect_bytes(declared)
    content = await _read_body(request, pool, visit)
    if encoding := headers.pop("content-encoding", ""):
        loop = asyncio.get_running_loop()
        content = await loop.run_in_executor(_INFLATER, inflate, content, encoding, pool.settings)
        visit.hold_bytes(len(content) - visit.bytes)
    leaving = asyncio.ensure_future(request.receive())  # After the body, only a disconnect comes.
    leaving.add_done_callback(
        lambda _: None if leaving.cancelled() else visit.cut_short(CallerLeft())
    )
    try:
        return await pool.answer(visit, partial(_decode, route, content, headers, request))
    finally:
        leaving.cancel()


async def _read_body(request: HttpRequest, pool: Pool, visit: Visit) -> bytes:
    pieces = []
    try:
        async for piece in request.stream():
            check_body_size(visit.bytes + len(piece), pool.settings)
            visit.hold_bytes(len(piece))
            pieces.append(piece)
    except ClientDisconnect:
        raise CallerLeft from None
    return b"".join(pieces)


def _decode(
    route: Route, content: bytes, headers: dict[str, str], request: HttpRequest, model: Endpoint
) -> Call[Response]:
    routes.check_no_parameter_among(request.query_params, model)
    body = Part(content, headers.get("content-type", ""))
    return routes.decode(Request(route, read_form(body) or body, headers), model)
