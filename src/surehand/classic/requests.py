"""Turning a request into the one item that `ClassicHandler` takes, and its answer into a reply."""

from __future__ import annotations

import base64
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from surehand.classic.replies import TorchServeError
from surehand.core.errors import ModelFailed
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part
from surehand.core.protocol.v2 import Tensor, items_of, pack
from surehand.core.protocol.v2_rest import read_inputs
from surehand.core.settings import Settings

Piece = tuple[bytes, int, dict[str, str]]
"""The body, status and headers of an answer, or of one piece of a streamed answer."""
WITHOUT_BODY = (204, 205, 304)
_NOT_CACHED = {"cache-control": "no-cache; no-store, must-revalidate, private"}


class Item(NamedTuple):
    request_id: str
    headers: Mapping[str, str]
    fields: list[tuple[str, str, bytes]]
    """The name, content type and content of each."""

    @property
    def repeatable_part(self) -> object:
        """What a repeated request shares. Its id, trace headers and multipart boundary are new."""
        return self.fields


def new_request_id() -> str:
    """Return a random UUID. `uuid.uuid4` takes three times as long."""
    text = os.urandom(16).hex()
    variant = "89ab"[int(text[16], 16) % 4]
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-{variant}{text[17:20]}-{text[20:]}"


def classic_request(
    request_id: str,
    headers: Mapping[str, str],
    fields: Sequence[tuple[str, Part]],
    envelope: str,
    has_pieces: bool = False,
) -> DecodedRequest[HttpResponse]:
    contents = [(name, part.content_type, part.content) for name, part in fields]
    item = Item(request_id, headers, contents)
    # BaseHandler reads these two headers from a batch's first request only. As parameters, they
    # keep requests that differ in them out of each other's chunks.
    kind = "explain" if headers.get("explain") == "True" else ""
    kind += "describe" if headers.get("describe") == "True" else ""
    parameters = {"envelope": envelope, "kind": kind} if envelope or kind else {}
    return DecodedRequest([item], parameters, "the request", _reply, has_pieces=has_pieces)


def response_of(piece: Piece) -> HttpResponse:
    body, status, headers = piece
    return HttpResponse(body, status, {**headers, **_NOT_CACHED})


def _reply(answers: list[Any]) -> HttpResponse:
    response = response_of(answers[0])
    if response.status >= 400:
        raise TorchServeError(response)
    return response


def query_fields(query_string: bytes) -> list[tuple[str, str]]:
    """TorchServe also splits a query string at semicolons."""
    return parse_qsl(query_string.decode("latin-1").replace(";", "&"), keep_blank_values=True)


def v2_body(request_id: str, inputs: Sequence[Tensor], settings: Settings) -> Part:
    """Write a gRPC call as v2 JSON, which is how KServe's TorchServe runtime passes one on."""
    document = {"id": request_id, "inputs": [_tensor_to_json(each, settings) for each in inputs]}
    return Part(json.dumps(document).encode())


def v2_outputs(response: HttpResponse) -> list[Tensor]:
    """Read a handler's v2 JSON back into the tensors of a gRPC response."""
    try:
        outputs = json.loads(response.body)["outputs"]
        return [_packed(each) for each in read_inputs({"inputs": outputs})]
    except (ValueError, LookupError, TypeError):
        raise ModelFailed(
            "the handler's answer is not v2 JSON, so gRPC cannot carry it. "
            "Set service_envelope=kservev2, or use HTTP"
        ) from None


def _tensor_to_json(tensor: Tensor, settings: Settings) -> dict[str, Any]:
    """KServe's runtime does not check a shape, and its clients send a file with the shape [-1]."""
    if tensor.datatype == "BYTES":
        elements = tensor.data
        if isinstance(elements, bytes):
            elements = items_of([replace(tensor, shape=[abs(math.prod(tensor.shape))])], settings)
        values = [base64.b64encode(each).decode() for each in elements]
    else:
        if isinstance(tensor.data, bytes):
            items_of([tensor], settings)  # This refuses bytes that do not fill the shape.
        values = tensor.values()
    return {"name": tensor.name, "shape": tensor.shape, "datatype": tensor.datatype, "data": values}


def _packed(tensor: Tensor) -> Tensor:
    if tensor.datatype == "BYTES":
        return replace(tensor, data=list(map(str, tensor.data)))
    data = pack(tensor.datatype, tensor.values())
    if data is None:
        raise ValueError(tensor.name)
    return replace(tensor, data=data)
