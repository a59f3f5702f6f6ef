"""The two ways in which a served model talks to its callers.

A `Handler` has the native dialect. A classic handler has TorchServe's: other routes, other error
bodies, and requests that are passed on whole. Each model has one, so that no other part of the
server needs to ask which kind of handler it has. `wrapper_dialect` has a variant of TorchServe's.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import parse_qsl

from starlette.types import Scope

from surehand.classic import replies
from surehand.classic.forms import fields_of
from surehand.classic.requests import (
    classic_request,
    new_request_id,
    query_fields,
    v2_body,
    v2_outputs,
)
from surehand.classic.spec import classic_spec
from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import NotFound, RequestError, nearest, quote
from surehand.core.protocol import decoding, on_error
from surehand.core.protocol.decoding import HttpRequest, WireFormat
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part, error_response
from surehand.core.protocol.v2 import ModelMetadata, decode_tensors
from surehand.core.telemetry import ID_HEADER, request_id
from surehand.repository.sources import ModelSource
from surehand.server.forms import read_form
from surehand.torchserve_files.registration import Registration
from surehand.workers.pool import WorkerPool

if TYPE_CHECKING:  # It imports gRPC, which is slow, so the workers are started first.
    from surehand.server.grpc_codec import InferMessage

SPELLED_NAMES = "surehand.header_names"
"""The key in an ASGI scope for the headers' names as they were sent, which ASGI does not keep."""
_MAX_LISTED_MODELS = 10


class ReceivedRequest(NamedTuple):
    """An HTTP inference request whose body has been read."""

    id: str
    wire_format: WireFormat
    explains: bool | None
    """Whether a classic handler is asked to explain. None on routes that do not tell it."""
    scope: Scope
    headers: dict[str, str]
    body: bytes


class Dialect(Protocol):
    inflates_bodies: bool
    """Whether the server undoes a body's Content-Encoding."""

    def request_id(self, headers: Mapping[str, str]) -> str: ...

    def decode_http(
        self, request: ReceivedRequest, model: ModelMetadata
    ) -> DecodedRequest[HttpResponse]: ...

    def decode_grpc(self, message: InferMessage, model: ModelMetadata) -> DecodedRequest[Any]: ...

    def error_response(self, error: RequestError) -> HttpResponse: ...

    def registration(self, pool: WorkerPool) -> Registration:
        """The batch and queue sizes that the management API reports."""

    async def customized_metadata(self, pool: WorkerPool, scope: Scope) -> dict[str, Any]:
        """The fields that `?customized=true` adds to the management API's description."""

    @staticmethod
    def no_model(name: str, version: str | None, served: Sequence[str]) -> RequestError: ...

    @staticmethod
    def no_route(route: str, served: Sequence[str]) -> RequestError: ...


def spec_and_dialect(source: ModelSource) -> tuple[ModelSpec, Dialect]:
    if source.classic:
        spec = classic_spec(source.name, source.classic, source.root, source.config)
        return spec, ClassicDialect(source.classic)
    return ModelSpec(source.handler, source.model_dir, source.config), NativeDialect()


class NativeDialect(Dialect):
    inflates_bodies = True

    def request_id(self, headers: Mapping[str, str]) -> str:
        return request_id(headers.get(ID_HEADER))

    def decode_http(
        self, request: ReceivedRequest, model: ModelMetadata
    ) -> DecodedRequest[HttpResponse]:
        if query := request.scope["query_string"]:
            names = dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True))
            decoding.check_no_parameter_among(names, model)
            on_error.check_not_among(names)
        body = Part(request.body, request.headers.get("content-type", ""))
        payload = read_form(body) or body
        return decoding.decode(HttpRequest(request.wire_format, payload, request.headers), model)

    def decode_grpc(self, message: InferMessage, model: ModelMetadata) -> DecodedRequest[Any]:
        return decode_tensors(
            message.inputs(),
            message.parameters(),
            message.output_names(),
            model,
            message.writer(model.name),
        )

    def error_response(self, error: RequestError) -> HttpResponse:
        return error_response(error)

    def registration(self, pool: WorkerPool) -> Registration:
        return Registration("", pool.settings.max_batch_size, 0, 0, pool.settings.max_queue)

    async def customized_metadata(self, pool: WorkerPool, scope: Scope) -> dict[str, Any]:
        return {}

    @staticmethod
    def no_model(name: str, version: str | None, served: Sequence[str]) -> RequestError:
        prefix = f"version {quote(version)} of " if version else ""
        return _not_found(f"{prefix}model {quote(name)}", served, name)

    @staticmethod
    def no_route(route: str, served: Sequence[str]) -> RequestError:
        return _not_found(route, served)


def list_names(models: Sequence[str]) -> str:
    """Return the first few names of models, for an error message."""
    shown = [quote(name) for name in sorted(models)[:_MAX_LISTED_MODELS]]
    if len(shown) < len(models):
        shown.append("...")
    return ", ".join(shown)


def _not_found(what: str, served: Sequence[str], asked_for: str = "") -> NotFound:
    if not served:
        return NotFound(f"no {what}. This server has no model yet")
    example = nearest(asked_for, served) or (served[0] if len(served) == 1 else "NAME")
    return NotFound(
        f"no {what}. This server has {list_names(served)}: POST to /predictions/{example}"
    )


class ClassicDialect(Dialect):
    inflates_bodies = False  # TorchServe leaves that to the handler.

    def __init__(self, registration: Registration) -> None:
        self._registration = registration

    def request_id(self, headers: Mapping[str, str]) -> str:
        """Never the caller's own id, since handlers rely on no two requests having the same."""
        return new_request_id()

    def decode_http(
        self, request: ReceivedRequest, model: ModelMetadata
    ) -> DecodedRequest[HttpResponse]:
        headers, fields = _headers_as_sent(request.scope, len(request.body)), []
        if request.explains is None:  # TorchServe's older routes make fields of the query string.
            query = query_fields(request.scope["query_string"])
            fields = [(name, Part(value.encode())) for name, value in query]
        else:
            if request.wire_format is WireFormat.PREDICTIONS:
                headers["url_path"] = request.scope["path_params"].get("rest", "")
            headers["explain"] = str(request.explains)
        fields += fields_of(Part(request.body, request.headers.get("content-type", "")))
        envelope = self._registration.envelope_on(is_v2=request.wire_format is WireFormat.V2)
        return classic_request(request.id, headers, fields, envelope, has_pieces=True)

    def decode_grpc(self, message: InferMessage, model: ModelMetadata) -> DecodedRequest[Any]:
        fields = [("data", v2_body(message.id, message.inputs(), model.settings))]
        envelope = self._registration.envelope_on(is_v2=True)
        decoded = classic_request(self.request_id({}), {}, fields, envelope)
        write = partial(self._write_grpc, message, model.name)
        return replace(decoded, reply=lambda answers: write(decoded.reply(answers)))

    def _write_grpc(self, message: InferMessage, name: str, response: HttpResponse) -> Any:
        return message.writer(name)(v2_outputs(response))

    def error_response(self, error: RequestError) -> HttpResponse:
        return replies.torchserve_error_response(error)

    def registration(self, pool: WorkerPool) -> Registration:
        return self._registration

    async def customized_metadata(self, pool: WorkerPool, scope: Scope) -> dict[str, Any]:
        headers = {**_headers_as_sent(scope, 0), "describe": "True"}
        envelope = self._registration.envelope_on(is_v2=False)
        decoded = classic_request(self.request_id({}), headers, [], envelope)
        answers = await pool.submit(
            decoded.items, decoded.parameters, item_label=decoded.item_label
        )
        body, document = decoded.reply(answers).body, None
        with suppress(ValueError, RecursionError):
            document = json.loads(body)
        return {"customizedMetadata": document if isinstance(document, dict) else {}}

    @staticmethod
    def no_model(name: str, version: str | None, served: Sequence[str]) -> RequestError:
        if version and name in served:
            return replies.no_version(name, version)
        return replies.no_model(name)

    @staticmethod
    def no_route(route: str, served: Sequence[str]) -> RequestError:
        return replies.no_route()


def _headers_as_sent(scope: Scope, body_bytes: int) -> dict[str, str]:
    """TorchServe reads a whole body before the handler runs, and corrects the headers to match."""
    headers = {
        spelled.decode("latin-1"): value.decode("latin-1")
        for spelled, (name, value) in zip(scope.get(SPELLED_NAMES, ()), scope["headers"])
        if name not in (b"transfer-encoding", b"expect")
    }
    if b"content-length" not in dict(scope["headers"]):
        headers["content-length"] = str(body_bytes)
    return headers
