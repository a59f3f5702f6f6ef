"""The routes of TorchServe's management API that change nothing: GET /models and /models/NAME."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from starlette.requests import Request

from surehand.classic import replies
from surehand.core.errors import RequestError
from surehand.core.protocol.messages import HttpResponse
from surehand.server.dialects import ClassicDialect
from surehand.server.registry import ModelRegistry, ServedModel
from surehand.workers.handle import WorkerHandle

_PAGE_SIZE = 100
_FIRST_WORKER_ID = 9000


async def list_models(registry: ModelRegistry, request: Request) -> HttpResponse:
    limit = _integer(request.query_params.get("limit"), _PAGE_SIZE)
    start = max(0, _integer(request.query_params.get("next_page_token"), 0))
    end = start + (limit if 0 <= limit <= _PAGE_SIZE else _PAGE_SIZE)
    names = sorted(registry.names)
    page: dict[str, Any] = {"nextPageToken": str(end)} if end <= len(names) else {}
    page["models"] = [
        {"modelName": name, "modelUrl": _url(registry.models[name])} for name in names[start:end]
    ]
    return replies.json_response(page)


async def describe_model(registry: ModelRegistry, request: Request) -> HttpResponse:
    name, version = request.path_params["name"], request.path_params.get("version")
    if version == "all" and (models := registry.versions(name)):
        return replies.json_response([_describe(model) for model in models])
    try:
        # These routes are TorchServe's, so their errors are too, whatever the model's dialect.
        model = registry.get(name, version, ClassicDialect)
        description = _describe(model)
        if request.query_params.get("customized", "").lower() == "true":
            description |= await model.dialect.customized_metadata(model.pool, request.scope)
    except RequestError as error:
        return replies.torchserve_error_response(error)
    return replies.json_response([description])


async def no_route(registry: ModelRegistry, request: Request) -> HttpResponse:
    return replies.no_route().response


async def read_only(registry: ModelRegistry, request: Request) -> HttpResponse:
    return replies.read_only()


def _integer(text: str | None, default: int) -> int:
    with suppress(ValueError):
        return int(text or "")
    return default


def _url(model: ServedModel) -> str:
    return (model.source.archive or model.source.handler).path.name


def _describe(model: ServedModel) -> dict[str, Any]:
    pool, workers = model.pool, model.pool.workers
    registration = model.dialect.registration(pool)
    size = pool.settings.workers or len(workers) or 1
    on_gpu = bool(pool.info and pool.info.device.startswith("cuda"))
    waiting = max(0, pool.admission.items - sum(each.items_in_handler for each in workers))
    return {
        "modelName": model.source.name,
        "modelVersion": model.source.version,
        "modelUrl": _url(model),
        "runtime": "python",
        "minWorkers": size,
        "maxWorkers": size,
        "batchSize": registration.batch_size,
        "maxBatchDelay": registration.max_batch_delay,
        "responseTimeout": math.ceil(pool.settings.chunk_timeout),
        "startupTimeout": registration.startup_timeout,
        "maxRetryTimeoutInSec": 300,
        "clientTimeoutInMills": 0,
        "parallelType": "",
        "parallelLevel": 0,
        "deviceType": "gpu" if on_gpu else "cpu",
        **dict.fromkeys(["continuousBatching", "useJobTicket", "useVenv", "stateful"], False),
        **dict.fromkeys(["sequenceMaxIdleMSec", "sequenceTimeoutMSec"], 0),
        **dict.fromkeys(["maxNumSequence", "maxSequenceJobQueueSize"], 0),
        "loadedAtStartup": True,
        "workers": [_describe_worker(each, on_gpu) for each in workers],
        "jobQueueStatus": {
            "remainingCapacity": max(0, registration.job_queue_size - waiting),
            "pendingRequests": waiting,
        },
    }


def _describe_worker(worker: WorkerHandle, on_gpu: bool) -> dict[str, Any]:
    age = time.monotonic() - worker.started_at
    started = datetime.fromtimestamp(time.time() - age, timezone.utc)
    return {
        "id": str(_FIRST_WORKER_ID + worker.slot),
        "startTime": started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": "READY",
        "memoryUsage": 0,  # TorchServe also reports 0 when its system metrics are off.
        "pid": worker.pid,
        "gpu": on_gpu,
        "gpuUsage": "N/A",
    }
