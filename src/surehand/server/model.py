"""A pool of workers in the shape that KServe's data plane expects."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

import kserve

from surehand.core.errors import RequestError
from surehand.core.protocol import routes
from surehand.core.protocol.limits import check_item_count
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part
from surehand.core.protocol.routes import HttpRequest, Route
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.telemetry.request_stats import ID_HEADER, RequestStats, request_id
from surehand.server import grpc_codec
from surehand.workers.pool import WorkerPool


class PooledModel(kserve.Model):  # type: ignore[misc]
    def __init__(self, name: str, pool: WorkerPool) -> None:
        super().__init__(name)
        self._pool = pool
        # KServe registers only a model that is ready at the start. `healthy` tells the truth.
        self.ready = True

    def load(self) -> bool:
        """Does nothing: KServe calls it on the event loop whenever the model is not healthy."""
        return True

    async def healthy(self) -> bool:
        self._pool.start()
        return self._pool.ready

    async def predict(self, payload: Any, headers: dict[str, str] | None = None) -> Any:
        """For requests that KServe has decoded itself."""
        stats = RequestStats(request_id((headers or {}).get(ID_HEADER)))
        if isinstance(payload, kserve.InferRequest):
            # Apart from the message, because gRPC has no float parameter.
            parameters, payload.parameters = payload.parameters or {}, None
            read = partial(grpc_codec.decode, parameters)
            response = await grpc_codec.infer(self._pool, payload.to_grpc(), read, stats)
            return response if payload.from_grpc else kserve.InferResponse.from_grpc(response)

        def decode(model: ModelMetadata) -> DecodedRequest[HttpResponse]:
            if isinstance(payload, bytes):
                return routes.decode(HttpRequest(Route.V1, Part(payload)), model)
            call = routes.from_envelope(payload, model)
            check_item_count(len(call.items), model.settings)
            return call

        try:
            with self._pool.visit(stats) as visit:
                self._pool.check_room()
                return json.loads((await self._pool.answer(visit, decode)).body)
        except RequestError as error:
            raise grpc_codec.Refusal(error) from None
