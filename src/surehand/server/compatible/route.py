"""A route whose body names the model: read it, choose, and hand over to `InferenceEndpoint`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surehand.core.errors import InvalidInput, RequestError, quote
from surehand.core.protocol import bodies
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.long_json import LONG, Place, parse_request
from surehand.core.protocol.messages import (
    DecodedRequest,
    HttpResponse,
    Part,
    check_body_size,
    check_item_count,
)
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.settings import Settings
from surehand.core.tasks import Task
from surehand.core.telemetry import RequestStats
from surehand.server.compatible.choosing import candidates, choose
from surehand.server.compatible.errors import openai_error_response
from surehand.server.compatible.request import TaskRequest
from surehand.server.dialects import NativeDialect, ReceivedRequest
from surehand.server.endpoint import InferenceEndpoint, headers_of, read_body
from surehand.server.forms import form_fields
from surehand.server.registry import ModelRegistry
from surehand.workers.request import InflightRequest


@dataclass(frozen=True)
class TaskRoute:
    """Resolves a route of another server's API, for the models that do one task."""

    task: Task
    decode: Callable[[TaskRequest], DecodedRequest[HttpResponse]]
    """It reads the fields that it knows. Any other field is then refused."""
    item_fields: tuple[str, ...] = ()
    """The fields that may list items, so that too long a list is refused before it is parsed."""
    error_response: Callable[[RequestError], HttpResponse] = openai_error_response
    takes_form: bool = False
    """Whether the body is a form, and not JSON."""

    def __call__(self, registry: ModelRegistry, scope: Scope) -> ASGIApp:
        return partial(self._answer, registry)

    async def _answer(
        self, registry: ModelRegistry, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The router answers a `RequestError` from here, as one that reached no model."""
        endpoint, replay = await self._find_endpoint(registry, headers_of(scope), receive)
        await endpoint(scope, replay, send)

    async def _find_endpoint(
        self, registry: ModelRegistry, headers: dict[str, str], receive: Receive
    ) -> tuple[InferenceEndpoint, Receive]:
        # Until the model is known, the limits are those of the candidate with the most room.
        pools = [model.pool for model in candidates(registry, self.task)]
        pool = max(pools, key=lambda each: (each.settings.max_body_bytes, -each.admission.bytes))
        check_body_size(int(headers.get("content-length", 0)), pool.settings)
        stats = RequestStats()
        deadline = stats.arrival + max(each.settings.timeout for each in pools)
        with InflightRequest(stats, deadline, pool.admission, lambda *_: None) as request:
            body = await read_body(pool, request, headers, receive, inflates=True)
            part = Part(body, headers.get("content-type", ""))
            parse = partial(self._fields, part, pool.settings)
            fields = await asyncio.to_thread(parse) if len(body) >= LONG else parse()
        pool = (await choose(registry, self.task, fields.get("model"))).pool
        dialect = _Translation(self, fields)
        endpoint = InferenceEndpoint(pool, dialect, WireFormat.V1, arrival=stats.arrival)
        return endpoint, _replaying(body, receive)

    def _fields(self, body: Part, settings: Settings) -> dict[str, Any]:
        def check(place: Place, count: int, _: Any) -> None:
            if place[1:] == (None,) and place[0] in self.item_fields:
                check_item_count(count, settings)

        if self.takes_form:
            return _read_form(body)
        document = bodies.read_json(body, partial(parse_request, check=check))
        if not isinstance(document, dict):
            raise InvalidInput(f"the body must be a JSON object, and is {quote(document)}")
        return document


def _read_form(body: Part) -> dict[str, Any]:
    """OpenAI's clients send a list as one field named `NAME[]` for each of its values."""
    if (form := form_fields(body)) is None:
        raise InvalidInput("the body is not a form. Send multipart/form-data")
    fields: dict[str, Any] = {}
    for name, part in form:
        value = part if part.content_type else bodies.read_field(part, str, body.content_type)
        stem = name.removesuffix("[]")
        if stem not in fields:
            fields[stem] = value if stem == name else [value]
        elif stem != name and isinstance(fields[stem], list):
            fields[stem].append(value)
        else:
            raise InvalidInput(f"the form has {quote(stem)} twice. Send it once")
    return fields


def _replaying(body: bytes, receive: Receive) -> Receive:
    """The chosen model's endpoint reads the body again, and so applies its own limits."""
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


class _Translation(NativeDialect):
    """The dialect of one request, whose body has been inflated and parsed already."""

    inflates_bodies = False

    def __init__(self, route: TaskRoute, fields: dict[str, Any]) -> None:
        self._route, self._fields = route, fields

    def decode_http(
        self, request: ReceivedRequest, model: ModelMetadata
    ) -> DecodedRequest[HttpResponse]:
        asked = TaskRequest(request.id, self._fields, model)
        self._fields = {}  # A slow reader should hold only its response in memory.
        decoded = self._route.decode(asked)
        asked.finish()
        return decoded

    def error_response(self, error: RequestError) -> HttpResponse:
        return self._route.error_response(error)
