"""The dialect of KServe's TorchServe runtime, for classic archives with `service_envelope=auto`.

On that runtime callers never reach TorchServe. A wrapper, built on KServe's Python library, checks
each request, passes it on, and rewrites the answer. It has only the v1 and v2 routes, so every
other route keeps TorchServe's own dialect.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from http.client import responses
from typing import Annotated, Any, NoReturn

from kserve.errors import ModelNotFound, ModelNotReady
from kserve.utils.utils import create_response_cloudevent, is_structured_cloudevent
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from surehand.classic.replies import TorchServeError
from surehand.classic.requests import classic_request
from surehand.core.errors import InvalidInput, NotFound, NotReady, RequestError
from surehand.core.protocol.bodies import media_type, read_json
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.long_json import parse_request
from surehand.core.protocol.messages import (
    JSON,
    MAX_COUNTS,
    DecodedRequest,
    HttpResponse,
    Part,
    dump_json,
)
from surehand.core.protocol.v2 import MAX_RANK, ModelMetadata
from surehand.server.dialects import ClassicDialect, ReceivedRequest
from surehand.server.grpc_codec import InferMessage
from surehand.torchserve_files.registration import Registration

_FORWARDED_HEADERS = ("x-request-id", "x-b3-traceid")
_EVENT_HEADERS = {"ce-specversion", "ce-source", "ce-type", "ce-id"}
_EVENT_TYPE = "application/cloudevents+json"
_MAX_LISTED_FAULTS = 10


def no_such_model(name: str) -> RequestError:
    return _Refusal(404, {"error": str(ModelNotFound(name))}, NotFound.code)


class _Refusal(TorchServeError):
    """A response that the wrapper writes itself, instead of reporting one of TorchServe's."""

    def __init__(self, status: int, body: Mapping[str, Any], code: str = "") -> None:
        super().__init__(HttpResponse(dump_json(body), status), code)


class WrapperDialect(ClassicDialect):
    def __init__(self, name: str, registration: Registration) -> None:
        super().__init__(registration)
        self._name = name

    def decode_http(
        self, request: ReceivedRequest, model: ModelMetadata
    ) -> DecodedRequest[HttpResponse]:
        if is_v2 := request.wire_format is WireFormat.V2:
            body, write = _read_v2(request), partial(_write_v2, self._name)
        else:
            body, event = _read_v1(request)
            write = partial(_write_v1, self._name, request.headers, event)
        sent = request.headers
        headers = {name: sent[name] for name in _FORWARDED_HEADERS if name in sent}
        headers |= {"Content-Type": JSON, "explain": str(request.explains)}
        envelope = self._registration.envelope_on(is_v2=is_v2)
        decoded = classic_request(request.id, headers, [("body", Part(body, JSON))], envelope)
        return replace(decoded, reply=lambda answers: write(_read_answer(decoded.reply(answers))))

    def _write_grpc(self, message: InferMessage, name: str, response: HttpResponse) -> Any:
        """Here the wrapper keeps the envelope's model name, and the id that it makes up."""
        written = super()._write_grpc(message, name, response)
        answer = json.loads(response.body)
        written.id, written.model_name = answer["id"], answer["model_name"] or name
        return written

    def error_response(self, error: RequestError) -> HttpResponse:
        """Any failure of TorchServe's is a 500, whose text quotes TorchServe's status and body."""
        if isinstance(error, _Refusal):
            return error.response
        if isinstance(error, NotReady):
            return HttpResponse(dump_json({"error": str(ModelNotReady(self._name))}), 503)
        failure = super().error_response(error)
        status = f"{failure.status} {responses.get(failure.status, '')}"
        text = f"HTTPStatusError : {_cause(failure)}, '{status}'"
        return HttpResponse(dump_json({"error": text}), 500)


def _cause(failure: HttpResponse) -> object:
    with suppress(ValueError, RecursionError):
        if failure.headers.get("content-type") == JSON:
            return json.loads(failure.body)
    return ""


def _parse(request: ReceivedRequest) -> Any:
    """Read JSON under any content type. The wrapper fails on most, even on one with a charset."""
    body = Part(request.body, request.headers.get("content-type", ""))
    return read_json(body, lambda text: parse_request(text, check=lambda *_: None))


def _read_v1(request: ReceivedRequest) -> tuple[bytes, dict[str, Any]]:
    """Return the body for the handler, and the attributes of the CloudEvent that it came in."""
    event = {name[3:]: text for name, text in request.headers.items() if name.startswith("ce-")}
    try:
        document = _parse(request)
    except InvalidInput as error:
        raise _unreadable(str(error)) from None
    if isinstance(document, dict) and is_structured_cloudevent(document):
        event, document = document, document.pop("data")
    if isinstance(document, dict) and not isinstance(document.get("instances", []), list):
        raise _Refusal(400, {"error": 'Expected "instances" to be a list'})
    try:
        return json.dumps(document, allow_nan=False).encode(), event
    except ValueError:
        raise _unreadable("JSON has no NaN or infinity. Send null") from None


def _unreadable(cause: str) -> _Refusal:
    return _Refusal(400, {"error": f"Unrecognized request format: {cause}"})


def _write_v1(
    name: str, sent: Mapping[str, str], event: dict[str, Any], answer: Any
) -> HttpResponse:
    """Answer a CloudEvent with an event of the same kind, binary or structured."""
    is_binary = sent.keys() >= _EVENT_HEADERS
    if not is_binary and media_type(sent.get("content-type", "")) != _EVENT_TYPE:
        return HttpResponse(dump_json(answer))
    # With CE_MERGE set, kserve copies the request's attributes, and expects these two among them.
    attributes = {"id": "", "time": "", **event}
    headers, body = create_response_cloudevent(name, answer, attributes, is_binary)
    return HttpResponse(body, 200, {**headers, "content-type": JSON if is_binary else _EVENT_TYPE})


class _Tensor(BaseModel):
    name: str
    shape: Annotated[list[int], Field(max_length=MAX_RANK)]
    datatype: str
    parameters: dict[str, Any] | None = None
    data: list[Any]


class _V2Request(BaseModel):
    # The wrapper in KServe's default image, which is older, takes a number as the id.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str | None = None
    inputs: Annotated[list[_Tensor], Field(max_length=MAX_COUNTS["inputs"])]
    parameters: dict[str, Any] | None = None


def _read_v2(request: ReceivedRequest) -> bytes:
    """The wrapper leaves these checks to FastAPI, which lists pydantic's faults in a 422."""
    try:
        parsed = _V2Request.model_validate(_parse(request), from_attributes=True)
    except InvalidInput as error:
        fault = {"type": "json_invalid", "loc": ["body"], "msg": str(error)}
        raise _Refusal(422, {"detail": [fault]}) from None
    except ValidationError as error:
        faults = error.errors(include_url=False)[:_MAX_LISTED_FAULTS]
        located = [{**each, "loc": ["body", *each["loc"]]} for each in faults]
        raise _Refusal(422, {"detail": located}) from None
    inputs = [{key: value for key, value in each if value is not None} for each in parsed.inputs]
    return dump_json({"id": parsed.id, "inputs": inputs})


def _write_v2(name: str, answer: Any) -> HttpResponse:
    """The envelope gives the name in the archive's manifest, and the wrapper the served one."""
    outputs = [{key: each.get(key) for key in _Tensor.model_fields} for each in answer["outputs"]]
    head = {"model_name": name, "model_version": answer["model_version"], "id": answer["id"]}
    return HttpResponse(dump_json({**head, "parameters": None, "outputs": outputs}))


def _read_answer(response: HttpResponse) -> Any:
    """Return the JSON that the envelope wrote. The handler's status and headers go no further."""
    if response.status >= 300:
        raise TorchServeError(response)
    try:
        return json.loads(response.body, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        text = f"JSONDecodeError : the handler's answer is not JSON: {error}"
        raise _Refusal(500, {"error": text}) from None


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"it has {word}")
