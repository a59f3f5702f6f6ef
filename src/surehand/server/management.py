"""The routes of TorchServe's management API that change nothing: GET /models and /models/N."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

from starlette.requests import Request

from surehand.classic import replies
from surehand.classic.spec import call_for, new_request_id
from surehand.core.errors import RequestError
from surehand.core.protocol.messages import HttpResponse
from surehand.core.telemetry.request_stats import RequestStats
from surehand.server.classic_rest import find_version, headers_as_sent
from surehand.server.registry import ModelRegistry
from surehand.torchserve_files.registration import Registration
from surehand.workers.handle import WorkerHandle
from surehand.workers.pool import WorkerPool

_PAGE = 100
_FIRST_WORKER_ID = 9000


async def answer(registry: ModelRegistry, request: Request) -> HttpResponse:
    if request.method not in ("GET", "HEAD"):
        return replies.read_only()
    name, _, version = request.path_params.get("rest", "").rstrip("/").partition("/")
    if not name:
        return replies.document(_page(registry, request.query_params))
    try:
        if "/" in version:
            raise replies.no_route()
        is_all = version == "all" and registry.versions(name)
        pools = (
            registry.versions(name) if is_all else [find_version(registry, name, version or None)]
        )
        described = [_describe(registry, pool) for pool in pools]
        classic = None if is_all else registry.source(pools[0]).classic
        if classic and request.query_params.get("customized", "").lower() == "true":
            headers = headers_as_sent(request.scope, request.headers, 0)
            described[0]["customizedMetadata"] = await _ask_handler(pools[0], classic, headers)
    except RequestError as error:
        return replies.refusal(error)
    return replies.document(described)


def _page(registry: ModelRegistry, query: Mapping[str, str]) -> dict[str, Any]:
    limit, start = _number(query.get("limit"), _PAGE), _number(query.get("next_page_token"), 0)
    limit, start = limit if 0 <= limit <= _PAGE else _PAGE, max(start, 0)
    names, end = sorted(registry.names), start + limit
    models = [
        {"modelName": name, "modelUrl": _url(registry, registry.pools[name])}
        for name in names[start:end]
    ]
    return {**({"nextPageToken": str(end)} if end <= len(names) else {}), "models": models}


def _number(text: str | None, default: int) -> int:
    with suppress(ValueError):
        return int(text or "")
    return default


def _url(registry: ModelRegistry, pool: WorkerPool) -> str:
    source = registry.source(pool)
    return (source.archive or source.handler).path.name


def _describe(registry: ModelRegistry, pool: WorkerPool) -> dict[str, Any]:
    source, settings, links = registry.source(pool), pool.effective_settings, pool.open_links()
    told = source.classic or Registration("", settings.max_batch_size, 0, 0, settings.max_queue)
    workers = settings.workers or len(links) or 1
    on_gpu = pool.device.startswith("cuda")
    waiting = pool.waiting_items
    return {
        "modelName": source.name,
        "modelVersion": source.version,
        "modelUrl": _url(registry, pool),
        "runtime": "python",
        "minWorkers": workers,
        "maxWorkers": workers,
        "batchSize": told.batch_size,
        "maxBatchDelay": told.max_batch_delay,
        "responseTimeout": math.ceil(settings.chunk_timeout),
        "startupTimeout": told.startup_timeout,
        "maxRetryTimeoutInSec": 300,
        "clientTimeoutInMills": 0,
        "parallelType": "",
        "parallelLevel": 0,
        "deviceType": "gpu" if on_gpu else "cpu",
        **dict.fromkeys(["continuousBatching", "useJobTicket", "useVenv", "stateful"], False),
        **dict.fromkeys(["sequenceMaxIdleMSec", "sequenceTimeoutMSec"], 0),
        **dict.fromkeys(["maxNumSequence", "maxSequenceJobQueueSize"], 0),
        "loadedAtStartup": True,
        "workers": [_worker(link, on_gpu) for link in links],
        "jobQueueStatus": {
            "remainingCapacity": max(0, told.job_queue_size - waiting),
            "pendingRequests": waiting,
        },
    }


def _worker(link: WorkerHandle, on_gpu: bool) -> dict[str, Any]:
    born = datetime.fromtimestamp(time.time() - (time.monotonic() - link.born), timezone.utc)
    return {
        "id": str(_FIRST_WORKER_ID + link.slot),
        "startTime": born.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": "READY",
        "memoryUsage": 0,  # As on a TorchServe that collects no system metrics
        "pid": link.pid,
        "gpu": on_gpu,
        "gpuUsage": "N/A",
    }


async def _ask_handler(
    pool: WorkerPool, registration: Registration, headers: dict[str, str]
) -> Any:
    stats = RequestStats(new_request_id())
    call = call_for(
        stats.id, {**headers, "describe": "True"}, [], registration.envelope_on(is_v2=False)
    )
    with pool.visit(stats) as visit:
        pool.check_room()
        body = (await pool.answer(visit, lambda _: call)).body
    with suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(body), dict):
            return parsed
    return {}
