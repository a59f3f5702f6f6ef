"""The management API's descriptions of the models, in TorchServe's shape."""

from __future__ import annotations

import math
import time
from datetime import datetime, timezone
from typing import Any

from starlette.types import Scope

from surehand.server.dialects import ClassicDialect
from surehand.server.registry import ModelRegistry, ServedModel
from surehand.torchserve_files.defaults import FIRST_WORKER_ID
from surehand.workers.handle import WorkerHandle

_PAGE_SIZE = 100


def list_models(registry: ModelRegistry, limit: int, page_token: int) -> dict[str, Any]:
    start = max(0, page_token)
    end = start + (limit if 0 <= limit <= _PAGE_SIZE else _PAGE_SIZE)
    names, models = sorted(registry.names), registry.models
    page: dict[str, Any] = {"nextPageToken": str(end)} if end <= len(names) else {}
    page["models"] = [
        {"modelName": name, "modelUrl": _url(models[name])} for name in names[start:end]
    ]
    return page


async def describe(
    registry: ModelRegistry, name: str, version: str | None, customized_for: Scope | None = None
) -> list[dict[str, Any]]:
    """With `customized_for`, a classic handler gets that request's headers and adds its own."""
    if version == "all" and (models := registry.versions(name)):
        return [_describe(model) for model in models]
    model = registry.get(name, version, ClassicDialect)
    description = _describe(model)
    if customized_for is not None:
        description |= await model.dialect.customized_metadata(model.pool, customized_for)
    return [description]


def _url(model: ServedModel) -> str:
    return model.url or (model.source.archive or model.source.handler).path.name


def _describe(model: ServedModel) -> dict[str, Any]:
    pool, workers = model.pool, model.pool.workers
    registration = model.dialect.registration(pool)
    size = pool.size or len(workers) or 1
    least, most = model.worker_range or (size, size)
    on_gpu = bool(pool.info and pool.info.device.startswith("cuda"))
    waiting = max(0, pool.admission.items - sum(each.items_in_handler for each in workers))
    return {
        "modelName": model.source.name,
        "modelVersion": model.source.version,
        "modelUrl": _url(model),
        "runtime": "python",
        "minWorkers": least,
        "maxWorkers": most,
        "batchSize": registration.batch_size,
        "maxBatchDelay": registration.max_batch_delay,
        "responseTimeout": math.ceil(pool.settings.chunk_timeout),
        "startupTimeout": registration.startup_timeout,
        "maxRetryTimeoutInSec": 300,
        "clientTimeoutInMills": 0,
        "parallelType": "",
        "parallelLevel": 0,
        "deviceType": "gpu" if on_gpu else "cpu",
        "continuousBatching": registration.is_continuous,
        **dict.fromkeys(["useJobTicket", "useVenv", "stateful"], False),
        **dict.fromkeys(["sequenceMaxIdleMSec", "sequenceTimeoutMSec"], 0),
        **dict.fromkeys(["maxNumSequence", "maxSequenceJobQueueSize"], 0),
        "loadedAtStartup": model.is_from_start,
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
        "id": str(FIRST_WORKER_ID + worker.slot),
        "startTime": started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": "READY",
        "memoryUsage": 0,  # TorchServe also reports 0 when its system metrics are off.
        "pid": worker.pid,
        "gpu": on_gpu,
        "gpuUsage": "N/A",
    }
