"""The metrics of TorchServe's front end, under its names, and the /metrics route that adds them.

They are kept as plain numbers and written out here. prometheus_client would add `_total` to the
counters' names, and takes a lock for each update.
"""

from __future__ import annotations

import socket
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import psutil
from prometheus_client import REGISTRY, exposition
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from surehand.classic.replies import is_handlers_answer
from surehand.core.errors import RequestError
from surehand.core.protocol.messages import HttpResponse
from surehand.core.telemetry import RequestStats
from surehand.server.dialects import ClassicDialect
from surehand.torchserve_files.defaults import FIRST_WORKER_ID

if TYPE_CHECKING:
    from starlette.requests import Request

    from surehand.repository.sources import ModelSource
    from surehand.server.registry import ModelRegistry

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_DEFAULT_VERSION = "default"
_HOSTNAME = socket.gethostname()
_HOST = {"Level": "Host", "Hostname": _HOSTNAME}
_MEGABYTE, _GIGABYTE = 2**20, 2**30
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

# Each metric's type and unit.
_FAMILIES = {
    "Requests2XX": ("counter", "Count"),
    "Requests4XX": ("counter", "Count"),
    "Requests5XX": ("counter", "Count"),
    "ts_inference_requests_total": ("counter", "Count"),
    "ts_inference_latency_microseconds": ("counter", "Microseconds"),
    "ts_queue_latency_microseconds": ("counter", "Microseconds"),
    "QueueTime": ("gauge", "Milliseconds"),
    "WorkerThreadTime": ("gauge", "Milliseconds"),
    "WorkerLoadTime": ("gauge", "Milliseconds"),
    "CPUUtilization": ("gauge", "Percent"),
    "MemoryUsed": ("gauge", "Megabytes"),
    "MemoryAvailable": ("gauge", "Megabytes"),
    "MemoryUtilization": ("gauge", "Percent"),
    "DiskUsage": ("gauge", "Gigabytes"),
    "DiskAvailable": ("gauge", "Gigabytes"),
    "DiskUtilization": ("gauge", "Percent"),
}


class _Sample(NamedTuple):
    name: str
    labels: Mapping[str, str]
    value: float


@dataclass(slots=True)
class _LatestAnswer:
    queue_seconds: float | None = None
    server_seconds: float = 0
    """The time that it spent neither in the queue nor in the handler's `predict`."""


@dataclass(slots=True)
class ModelTotals:
    """The totals for one model, and one version as the callers named it."""

    requests: int = 0
    seconds: float = 0
    queue_seconds: float = 0

    def add_answer(
        self, stats: RequestStats, error: RequestError | None = None, *, is_http: bool = True
    ) -> None:
        """Time a request if the handler answered it. TorchServe adds up only those over HTTP."""
        if stats.started is None or (error and not is_handlers_answer(error)):
            return
        now = time.monotonic()
        _latest.queue_seconds = queue_seconds = max(0.0, stats.started - stats.arrival)
        _latest.server_seconds = now - stats.started - stats.model_seconds
        if is_http:
            self.seconds += now - stats.arrival
            self.queue_seconds += queue_seconds


_totals: defaultdict[tuple[str, str], ModelTotals] = defaultdict(ModelTotals)
_responses: Counter[int] = Counter()
_latest = _LatestAnswer()


def count_request(source: ModelSource, names_version: bool) -> ModelTotals:
    """Count a request. Only a served model is counted, so callers cannot create new labels."""
    totals = _totals[source.name, source.version if names_version else _DEFAULT_VERSION]
    totals.requests += 1
    return totals


def remove_series(source: ModelSource, is_last_version: bool) -> None:
    """Remove a version's series. Requests that are still open do not create them again."""
    _totals.pop((source.name, source.version), None)
    if is_last_version:
        _totals.pop((source.name, _DEFAULT_VERSION), None)


def counting_responses(application: ASGIApp) -> ASGIApp:
    """Count each HTTP response by its status. TorchServe includes probes and scrapes."""
    psutil.cpu_percent()  # Each call measures from the one before it.

    async def counting(scope: Scope, receive: Receive, send: Send) -> None:
        def count_and_send(message: Message) -> Awaitable[None]:
            if "status" in message:
                _responses[message["status"]] += 1
            return send(message)

        await application(scope, receive, count_and_send)

    return counting


async def scrape(registry: ModelRegistry, request: Request) -> HttpResponse:
    """Answer /metrics. Each `name[]` in the query chooses the samples of that name."""
    names = request.query_params.getlist("name[]")
    collected = REGISTRY.restricted_registry(names) if names else REGISTRY
    if ClassicDialect not in registry.dialects:
        encode, content_type = exposition.choose_encoder(request.headers.get("accept", ""))
        return HttpResponse(encode(collected), headers={"content-type": content_type})
    # OpenMetrics has no counters without `_total`, so TorchServe answers only in the older format.
    text = exposition.generate_latest(collected)
    # A name may appear only once, and a handler may have taken one of these.
    shown = [name for name in _FAMILIES if f"# TYPE {name} ".encode() not in text]
    text += _write([name for name in shown if name in names or not names], registry)
    return HttpResponse(text, headers={"content-type": _TEXT_FORMAT})


def _write(names: list[str], registry: ModelRegistry) -> bytes:
    """The labels keep TorchServe's order and last comma, for scripts that search the text."""
    lines = {}
    for name in names:
        kind, unit = _FAMILIES[name]
        lines[name] = [f"# HELP {name} TorchServe's metric, in {unit}\n# TYPE {name} {kind}\n"]
    for name, labels, value in (*_request_samples(), *_load_samples(registry), *_host_samples()):
        if name in lines:
            pairs = (f'{key}="{text.translate(_LABEL_ESCAPES)}",' for key, text in labels.items())
            lines[name].append(f"{name}{{{''.join(pairs)}}} {float(value)}\n")
    return "".join(line for family in lines.values() for line in family).encode(errors="replace")


def _request_samples() -> Iterator[_Sample]:
    by_class: Counter[str] = Counter()
    for status, count in _responses.items():  # TorchServe counts a redirect as a 5XX.
        by_class[{2: "Requests2XX", 4: "Requests4XX"}.get(status // 100, "Requests5XX")] += count
    for name, count in by_class.items():
        yield _Sample(name, _HOST, count)
    for (model, version), totals in _totals.items():
        labels = {"model_name": model, "model_version": version, "hostname": _HOSTNAME}
        yield _Sample("ts_inference_requests_total", labels, totals.requests)
        if totals.seconds:
            yield _Sample("ts_inference_latency_microseconds", labels, totals.seconds * 1e6)
            yield _Sample("ts_queue_latency_microseconds", labels, totals.queue_seconds * 1e6)
    if _latest.queue_seconds is not None:
        yield _Sample("QueueTime", _HOST, _milliseconds(_latest.queue_seconds))
    yield _Sample("WorkerThreadTime", _HOST, _milliseconds(_latest.server_seconds))


def _load_samples(registry: ModelRegistry) -> Iterator[_Sample]:
    for model in registry.models.values():
        for worker in model.pool.workers:
            name = f"W-{FIRST_WORKER_ID + worker.slot}-{model.source.name}_{model.source.version}"
            labels = {"WorkerName": name, **_HOST}
            yield _Sample("WorkerLoadTime", labels, _milliseconds(worker.load_seconds))


def _host_samples() -> list[_Sample]:
    memory, disk = psutil.virtual_memory(), psutil.disk_usage("/")
    values = {
        "CPUUtilization": psutil.cpu_percent(),
        "MemoryUsed": memory.used / _MEGABYTE,
        "MemoryAvailable": memory.available / _MEGABYTE,
        "MemoryUtilization": memory.percent,
        "DiskUsage": disk.used / _GIGABYTE,
        "DiskAvailable": disk.free / _GIGABYTE,
        "DiskUtilization": disk.percent,
    }
    return [_Sample(name, _HOST, value) for name, value in values.items()]


def _milliseconds(seconds: float) -> int:
    return max(0, int(seconds * 1000))
