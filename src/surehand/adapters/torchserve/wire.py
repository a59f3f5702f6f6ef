"""Recovers one request of a TorchServe batch as the caller sent it, and sets its reply's head."""

from __future__ import annotations

import json
from dataclasses import replace
from http.client import responses
from typing import Any

from surehand.adapters.torchserve import grpc
from surehand.adapters.torchserve.headers import callers_headers
from surehand.core.errors import InvalidInput, NotFound, RequestError, TooLarge
from surehand.core.protocol import bodies, decoding
from surehand.core.protocol.decoding import HttpRequest, WireFormat
from surehand.core.protocol.events import prefers_events
from surehand.core.protocol.messages import JSON, DecodedRequest, HttpResponse, Part, error_response
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.text import too_deep
from surehand.core.telemetry import RequestStats

# This is TorchServe's default limit on a request or a response. A longer response kills the worker,
# and a worker cannot learn the configured limit.
MAX_MESSAGE_BYTES = 6_553_500

_BODY_LOST = (
    "the server read the body as a form and dropped it. "
    "Send the header Content-Type: application/json, or text/plain for text, "
    "or application/octet-stream for a file"
)
_PART_HEAD_BYTES = 2048  # This exceeds a form part's boundary, name and file name together.


class TorchServeRequest:
    def __init__(self, row: dict[str, Any], context: Any, index: int) -> None:
        self._row = row
        # Besides the headers, this holds a dict of properties under each field's name.
        self._properties = context.get_all_request_header(index)
        # TorchServe makes the id, and its response carries that id instead of the caller's.
        request_id = str((context.request_ids or {}).get(index, ""))
        self.stats = RequestStats.begin(request_id, callers_headers(self._properties, context))
        self._headers = {
            name.lower(): value
            for name, value in self._properties.items()
            if isinstance(value, str)
        }
        self._is_grpc = not self._headers
        self._is_model_infer = self._is_grpc and self._field_type("body") == JSON
        is_inference = bool(row) or "explain" in self._headers
        self.asks_description = not is_inference and self._headers.get("describe") == "True"
        # Multi Model Server has no such socket, and so no intermediate responses.
        can_stream = bool(getattr(context, "cl_socket", None))
        self.asks_events = can_stream and prefers_events(self._headers.get("accept", ""))

    def decode(self, model: ModelMetadata) -> DecodedRequest[HttpResponse]:
        if self._is_model_infer:
            return grpc.decode_model_infer(bodies.read_json(self._part("body")), model)
        if self._headers.get("explain") == "True":
            raise NotFound("surehand has no explain route. Call predict")
        if self._is_grpc:
            return grpc.decode_predictions({name: self._part(name) for name in self._row}, model)
        content_type = self._headers.get("content-type", "")
        kind = bodies.media_type(content_type)
        payload: Part | dict[str, Part]
        if kind == bodies.URL_ENCODED or kind.startswith("multipart/form-data"):
            payload = self._form(kind)
        else:
            name = "body" if "body" in self._row else next(iter(self._row), "body")
            payload = Part(self._part(name).content, content_type or self._field_type(name))
        # Only /predictions sets `url_path`. Routes such as /invocations set neither that nor
        # `explain`, and the v1 and v2 routes set only `explain`.
        is_protocol = "explain" in self._headers and "url_path" not in self._headers
        wire_format = WireFormat.V1_OR_V2 if is_protocol else WireFormat.PREDICTIONS
        return decoding.decode(HttpRequest(wire_format, payload, self._headers), model)

    def _form(self, kind: str) -> dict[str, Part]:
        if self._headers.get("content-encoding", "").strip().lower() not in ("", "identity"):
            raise InvalidInput(f"{_BODY_LOST}. A real form must not be compressed")
        if not self._row or not all(map(bodies.is_field_name, self._row)):
            raise InvalidInput(_BODY_LOST)
        fields = {name: self._part(name) for name in self._row}
        # TorchServe keeps only the last of several files with one name. Content-Length is the only
        # sign of that, and it cannot be compared once a JSON file has been parsed.
        if kind != bodies.URL_ENCODED and not any(map(self._is_parsed, fields)):
            sent = self._headers.get("content-length", "")
            kept = sum(len(part.content) + _PART_HEAD_BYTES for part in fields.values())
            if sent.isdecimal() and int(sent) > kept:
                raise InvalidInput(
                    "the form has a name twice, and the server kept only the last. "
                    'Send several items as "instances"'
                )
        return fields

    def _is_parsed(self, name: str) -> bool:
        return self._field_type(name) == JSON and not isinstance(
            self._row[name], (bytes, bytearray)
        )

    def _field_type(self, name: str) -> str:
        described = self._properties.get(name)
        return str(described.get("content-type") or "") if isinstance(described, dict) else ""

    def _part(self, name: str) -> Part:
        """Return a field as it was sent, even if TorchServe's `decode_input_request` parsed it."""
        value, content_type = self._row.get(name, b""), self._field_type(name)
        if isinstance(value, (bytes, bytearray)):
            return Part(bytes(value), content_type)
        if isinstance(value, str) and content_type != JSON:
            return Part(value.encode(errors="surrogatepass"), content_type)
        try:
            return Part(json.dumps(value).encode(), JSON)
        except RecursionError:
            raise too_deep() from None

    def error_response(self, error: RequestError) -> HttpResponse:
        response = error_response(error)
        return replace(response, body=grpc.error_reply(error)) if self._is_model_infer else response

    def checked(self, response: HttpResponse) -> HttpResponse:
        if len(response.body) > MAX_MESSAGE_BYTES and self._is_grpc:
            raise TooLarge(
                f"the answer is {len(response.body):,} bytes, and TorchServe's gRPC carries "
                f"{MAX_MESSAGE_BYTES:,}. Send fewer items, or use HTTP"
            )
        return response

    def set_head(self, response: HttpResponse, context: Any, index: int) -> None:
        """With continuous batching, the request's index changes from one call to the next."""
        context.set_response_status(response.status, responses.get(response.status, ""), index)
        for name, value in response.with_headers(self.stats.headers()).headers.items():
            context.set_response_header(index, name, value)
        if self._is_grpc:  # StreamPredictions kills a worker whose response lacks this header.
            context.set_response_header(index, "ts_stream_next", "false")
