"""The inference routes. KServe's own parse by content type, and lack 413, 429 and 504."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable
from functools import partial

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response as HttpResponse

from surehand.errors import NotReady
from surehand.protocol import routes
from surehand.protocol.limits import check_body_size
from surehand.protocol.long_json import LONG
from surehand.protocol.messages import Call, Part, Response, as_request_error, error_response
from surehand.protocol.routes import Request, Route
from surehand.protocol.v2 import Endpoint
from surehand.server.forms import read_form
from surehand.server.pool import Pool

_PATHS = {
    "/predictions/{}": Route.PREDICTIONS,
    "/v1/models/{}:predict": Route.V1,
    "/v2/models/{}/infer": Route.V2,
}


def add_inference_routes(app: Starlette, pool: Pool) -> None:
    """Call this before KServe adds its routes: the earlier one wins."""
    for path, route in _PATHS.items():
        app.add_route(path.format(pool.name), partial(_infer, pool, route), methods=["POST", "PUT"])


def to_http(response: Response) -> HttpResponse:
    return HttpResponse(response.body, response.status, response.headers)


async def _infer(pool: Pool, route: Route, request: HttpRequest) -> HttpResponse:
    arrival = time.monotonic()
    try:
        body = await _read_body(request, pool)
        decode = partial(_decode, route, body, request)
        # There is no telling how long a compressed body is.
        size = LONG if "content-encoding" in request.headers else len(body)
        return to_http(await _unless_caller_leaves(request, pool.answer(decode, arrival, size)))
    except ClientDisconnect:
        return to_http(error_response(NotReady("the caller has gone")))
    except Exception as error:
        return to_http(error_response(as_request_error(error)))


async def _read_body(request: HttpRequest, pool: Pool) -> bytes:
    check_body_size(int(request.headers.get("content-length", 0)), pool.settings)
    pieces, size = [], 0
    async for piece in request.stream():
        pieces.append(piece)
        size += len(piece)
        check_body_size(size, pool.settings)
    return b"".join(pieces)


def _decode(route: Route, content: bytes, request: HttpRequest, model: Endpoint) -> Call[Response]:
    routes.check_no_parameter_among(request.query_params, model)
    headers = dict(request.headers)
    body = Part(content, headers.get("content-type", ""))
    form = None if "content-encoding" in headers else read_form(body)
    return routes.decode(Request(route, form or body, headers), model)


async def _unless_caller_leaves(request: HttpRequest, work: Awaitable[Response]) -> Response:
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())  # After the body, only a disconnect comes.
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
