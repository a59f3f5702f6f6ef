"""The inference routes. KServe's own parse by content type, and lack 413, 429 and 504."""

from __future__ import annotations

import asyncio
import re
from functools import partial

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse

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
        app.add_route(path.format(pool.name), partial(infer, pool, route), methods=_METHODS)


def trace_of(request: HttpRequest) -> Trace:
    return Trace(request_id(request.headers.get(ID_HEADER)))


def to_http(response: Response) -> HttpResponse:
    return HttpResponse(response.body, response.status, response.headers)


async def infer(pool: Pool, route: Route, request: HttpRequest) -> HttpResponse:
    trace = trace_of(request)
    try:
        with pool.visit(trace) as visit:
            response = await _answer(pool, route, request, visit)
    except RequestError as error:
        response = error_response(error)
    return to_http(response.with_headers(trace.headers()))


async def _answer(pool: Pool, route: Route, request: HttpRequest, visit: Visit) -> Response:
    headers = dict(request.headers)
    declared = int(headers.get("content-length", 0))
    check_body_size(declared, pool.settings)
    pool.check_room()
    visit.expect_bytes(declared)
    content = await _read_body(request, pool, visit)
    if encoding := headers.pop("content-encoding", ""):
        content = await asyncio.to_thread(inflate, content, encoding, pool.settings)
        visit.hold_bytes(len(content) - visit.bytes)
    leaving = asyncio.ensure_future(request.receive())  # After the body, only a disconnect comes.
    leaving.add_done_callback(lambda _: visit.cut_short(CallerLeft()))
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
