"""TorchServe's InferenceAPIsService."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from grpc_interceptor.exceptions import GrpcException

from surehand.adapters.torchserve.grpc import decode_predictions
from surehand.classic import replies
from surehand.classic.requests import classic_request
from surehand.core.errors import InvalidInput, RequestError
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.telemetry import RequestStats
from surehand.server import torchserve_metrics
from surehand.server.auth import ApiKey
from surehand.server.dialects import ClassicDialect
from surehand.server.endpoint import infer, infer_in_pieces
from surehand.server.grpc_codec import GrpcError, admit, call_headers, count_refusal
from surehand.server.management.api import no_worker
from surehand.server.registry import ModelRegistry, ServedModel
from surehand.server.torchserve_grpc.errors import handler_failure, to_grpc_exception
from surehand.server.torchserve_grpc.messages import MESSAGES, streaming, unary
from surehand.workers.request import InflightRequest

_SERVICE = "org.pytorch.serve.grpc.inference.InferenceAPIsService"


def inference_service(registry: ModelRegistry, key: ApiKey | None) -> Any:
    service = _Service(registry, key)
    methods = {
        "Ping": unary(service.ping, "Empty"),
        "Predictions": unary(service.predict, "Predictions"),
        "StreamPredictions": streaming(service.stream, "Predictions"),
        "StreamPredictions2": streaming(_refuse_sequences, "Predictions"),
    }
    return grpc.method_handlers_generic_handler(_SERVICE, methods)


class _Service:
    def __init__(self, registry: ModelRegistry, key: ApiKey | None) -> None:
        self._registry = registry
        self._key = key

    async def ping(self, message: Any, context: Any) -> Any:
        status = "Healthy" if self._registry.ready else "Unhealthy"
        return MESSAGES["Text"](text=json.dumps({"status": status}, indent=2))

    async def predict(self, message: Any, context: Any) -> Any:
        """A handler that streams has its pieces joined."""
        with self._open(message, context) as (model, request):
            decode = partial(_decode, message, model, request)
            return _prediction(await infer(model.pool, request, decode))

    async def stream(self, message: Any, context: Any) -> None:
        """Only a classic handler sends pieces here. A `Handler` sends one message."""

        async def write(piece: HttpResponse) -> None:
            await context.write(_prediction(piece))

        with self._open(message, context) as (model, request):
            decode = partial(_decode, message, model, request)
            if model.source.classic:
                last = await infer_in_pieces(model.pool, request, decode, write)
            else:
                last = await infer(model.pool, request, decode)
            request.hold_unsent(len(last.body))
            await write(last)

    @contextmanager
    def _open(self, message: Any, context: Any) -> Iterator[tuple[ServedModel, InflightRequest]]:
        """Admit and count a call, and turn its failure into a gRPC error."""
        model = self._model(message)
        totals = torchserve_metrics.count_request(model.source, bool(message.model_version))
        headers = call_headers(context, self._key)
        stats = RequestStats.begin(model.dialect.request_id(headers), headers)
        try:
            with model.pool.open_request(stats) as request:
                if model.pool.size == 0 and model.source.classic:
                    raise no_worker(message.model_name, message.model_version or None)
                admit(model.pool, request, message.ByteSize())
                yield model, request
        except RequestError as error:
            raise (handler_failure(error) if model.source.classic else GrpcError(error)) from None
        finally:
            context.set_trailing_metadata(tuple(stats.headers().items()))
        totals.add_answer(stats, is_http=False)

    def _model(self, message: Any) -> ServedModel:
        """TorchServe reports an unknown model as INTERNAL, and its clients may rely on that."""
        name, version = message.model_name, message.model_version or None
        try:
            if not name:
                raise InvalidInput("Parameter model_name is required.")
            return self._registry.get(name, version, ClassicDialect)
        except RequestError as error:
            count_refusal(error)
            last_line = "" if name else "BadRequestException.()"
            raise to_grpc_exception(error, grpc.StatusCode.INTERNAL, last_line) from None


def _decode(
    message: Any, model: ServedModel, request: InflightRequest, metadata: ModelMetadata
) -> DecodedRequest[HttpResponse]:
    fields = {each.name: Part(each.content) for each in message.inputs}
    if not model.source.classic:
        return decode_predictions(fields, metadata)
    # On TorchServe, a classic handler gets no header and no content type from a gRPC call.
    envelope = model.source.classic.envelope_on(is_v2=True)
    decoded = classic_request(request.stats.id, {}, list(fields.items()), envelope)

    def reply(answers: list[Any]) -> HttpResponse:
        """TorchServe ignores the status that a handler sets on its answer."""
        try:
            return decoded.reply(answers)
        except replies.TorchServeError as error:
            if not replies.is_handlers_answer(error):
                raise
            request.streamed_error = error
            return error.response

    return replace(decoded, reply=reply)


def _prediction(response: HttpResponse) -> Any:
    return MESSAGES["Prediction"](prediction=response.body)


async def _refuse_sequences(message: Any, context: Any) -> None:
    raise GrpcException(
        "StreamPredictions2 is for sequenceBatching, which only TorchServe runs. "
        "Call Predictions or StreamPredictions",
        grpc.StatusCode.UNIMPLEMENTED,
    )
