"""A side that is a model in this process. It is asked through the built-in server's own code."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from typing import Any, cast

import httpx
from starlette.types import Receive, Scope, Send

from surehand.compare.answers import has_nan
from surehand.compare.requests import Route
from surehand.compare.sides import NAN_HEADER, Side
from surehand.core.engine.model_info import ModelInfo
from surehand.core.errors import SetupError
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.messages import DecodedRequest, HttpResponse
from surehand.server.dialects import SPELLED_NAMES, Dialect
from surehand.server.endpoint import InferenceEndpoint
from surehand.server.registry import ServedModel
from surehand.server.wrapper_routes import dialect_on


async def wait_for_load(model: ServedModel, name: str, limit: float) -> ModelInfo:
    try:
        return await asyncio.wait_for(model.pool.loaded(), limit)
    except asyncio.TimeoutError:
        raise SetupError(
            f"{name} had not loaded after {limit:g} s. If it needs longer, raise timeout."
        ) from None
    except SetupError as error:
        raise SetupError(f"{name} did not load. {error}") from None


def side_of(model: ServedModel, name: str, title: str, route: Route, timeout: float) -> Side:
    """No port is opened: the client calls the endpoint as an ASGI application."""
    wire_format = WireFormat[route.name]
    dialect = cast(Dialect, _MarksNan(dialect_on(wire_format, model)))
    endpoint = InferenceEndpoint(model.pool, dialect, wire_format, explains=False)

    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path_params"] = {"name": model.source.name}
        scope[SPELLED_NAMES] = [header.title() for header, _ in scope["headers"]]
        await endpoint(scope, receive, send)

    client = httpx.AsyncClient(transport=httpx.ASGITransport(application), timeout=None)
    url = httpx.URL("http://localhost" + route.value.format(model.source.name))
    return Side(name, title, client, url, route, timeout)


class _MarksNan:
    """Wraps a dialect. A response has `null` for NaN, so two broken models would seem to agree."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dialect, name)

    def decode_http(self, *arguments: Any) -> DecodedRequest[HttpResponse]:
        decoded = self._dialect.decode_http(*arguments)

        def reply(answers: list[Any]) -> HttpResponse:
            response = decoded.reply(answers)
            return response.with_headers({NAN_HEADER: "1"}) if has_nan(answers) else response

        # Pieces are joined, because this client cannot take a stream that is cut off.
        return replace(decoded, reply=reply, has_pieces=False)
