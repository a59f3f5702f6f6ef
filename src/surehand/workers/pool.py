"""The worker pool of one model. Every transport, and `tune`, runs items through `submit`."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from surehand.core.engine.model_calls import (
    CALL_LABEL,
    NO_OTHER_MODELS,
    check_no_cycle,
)
from surehand.core.engine.model_info import ModelInfo
from surehand.core.errors import (
    NotReady,
    RequestError,
    SetupError,
    UnknownModel,
    not_loaded,
)
from surehand.core.metrics.samples import MetricSample
from surehand.core.protocol.messages import check_item_count
from surehand.core.settings import Settings
from surehand.core.telemetry import Metric, RequestStats
from surehand.workers.admission import AdmissionController
from surehand.workers.group import WorkerGroup
from surehand.workers.handle import WorkerHandle
from surehand.workers.ipc import ChangeSettings, StartCall, Update
from surehand.workers.launch import Launcher
from surehand.workers.recovery import run_order
from surehand.workers.request import InflightRequest, Shard

_RECHECK_SECONDS = 1  # For this long after its arrival, a request that has not run can be refused.
_MIN_STALL_SECONDS = 1  # A worker that stalls for less than this still gets new shards.


class PoolMetrics:
    """Where a pool sends its measurements. This base class discards them."""

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        """Take a value of one of surehand's metrics."""

    def record(self, sample: MetricSample) -> None:
        """Take a value of a metric that the handler reports itself."""


class WorkerPool:
    """Admits requests, splits them into shards, and dispatches those to the workers.

    async with WorkerPool("news", in_processes(spec, folder), settings) as pool:
        await pool.loaded()
        answers = await pool.submit(["Markets closed higher."])
    """

    def __init__(
        self,
        name: str,
        launch: Launcher,
        settings: Settings,
        metrics: PoolMetrics | None = None,
        *,
        waits_for_load: bool = False,
        find_pool: Callable[[str], WorkerPool] | None = None,
        request_start: Callable[[WorkerPool], None] | None = None,
    ) -> None:
        """With `waits_for_load`, a request during the first load waits instead of getting a 503.

        `find_pool` returns the model that `surehand.call` names, or raises `CallFailed`.
        `request_start` is called in place of `start` when a request finds the pool unloaded.
        """
        self.name = name
        self.size = settings.workers
        """How many workers it has while it is loaded. None is one for each GPU, or else one."""
        self.last_used = time.monotonic()
        self.settings = settings
        """Once a worker has loaded, these include the limits that the handler's class sets."""
        self.admission = AdmissionController(settings)
        self._waits_for_load = waits_for_load
        self._metrics = metrics or PoolMetrics()
        self._group = WorkerGroup(
            name,
            launch,
            self._metrics.measure,
            self._on_change,
            self._on_update,
            self._call_model,
        )
        self._find_pool = find_pool
        self._request_start = request_start or WorkerPool.start
        self._is_stopped = False
        self._loads_on_demand = False
        """Whether it counts as ready without a worker, because a request would load it."""
        self._unloads_when_idle = False
        self._waiters = 0
        self._changed = asyncio.Event()
        self._open_requests: set[InflightRequest] = set()
        # These two are ordered sets.
        self._queued_requests: dict[InflightRequest, None] = {}
        self._pending_shards: dict[Shard, None] = {}

    async def __aenter__(self) -> WorkerPool:
        self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def submit(
        self,
        items: Sequence[Any],
        parameters: Mapping[str, Any] | None = None,
        deadline: float | None = None,
        *,
        item_label: str = "instances[{}]",
        fails_items: bool = False,
        request: InflightRequest | None = None,
    ) -> list[Any]:
        """Return one answer for each item, in order, or raise `RequestError`.

        `deadline` is on the clock of `time.monotonic`, and defaults to the `timeout` setting. A
        transport that opened a `request` in order to read the body passes that instead.

        With `fails_items`, an item that fails has a `RequestError` in place of its answer. Bad
        parameters, the deadline and overload still fail the whole request.
        """
        if request is None:
            with self.open_request(RequestStats(), deadline) as request:
                self.check_capacity()
                await self.model_info()
                return await self.submit(
                    items,
                    parameters,
                    item_label=item_label,
                    fails_items=fails_items,
                    request=request,
                )
        request.stats.items = len(items)
        check_item_count(len(items), self.settings)
        self.admission.check_items(len(items))
        shard = request.enqueue(items, parameters or {}, item_label, fails_items)
        self._queued_requests[request] = None
        try:
            self._dispatch(shard)
            return await request.outcome
        finally:
            for shard in request.shards:
                self._pending_shards.pop(shard, None)
                for worker in self._group.workers.values():
                    worker.cancel(shard)
            request.dequeue()
            del self._queued_requests[request]

    def pause(self, request: InflightRequest, is_paused: bool) -> None:
        """Stop or resume a request's streams."""
        request.is_paused = is_paused
        for shard in request.shards:
            for worker in self._group.workers.values():
                worker.pause(shard, is_paused)

    def open_request(self, stats: RequestStats, deadline: float | None = None) -> InflightRequest:
        """Use the result in a `with` statement. Closing it logs and counts the request."""
        if deadline is None:
            deadline = stats.arrival + self.settings.timeout
        request = InflightRequest(stats, deadline, self.admission, self._on_close)
        self._open_requests.add(request)
        return request

    def check_capacity(self) -> None:
        """Refuse a request that cannot be admitted, before any time is spent on reading it."""
        if self._is_stopped:
            raise NotReady("the model has been stopped")
        if self.size == 0:
            raise NotReady("the model has been scaled to 0 workers. Scale it up first")
        self.demand()
        if self._group.is_failing or not (self.info or self._waits_for_load):
            raise self._not_ready()
        self.admission.check_items(1)

    async def model_info(self) -> ModelInfo:
        """Wait until a first worker has loaded. If that load fails, raise a 503."""
        while self.is_starting and not self._is_stopped:
            self.demand()  # The pool may have been unloaded before its first load ended.
            self._changed.clear()
            await self._changed.wait()
        if not self.info:
            raise self._not_ready()
        return self.info

    def start(self) -> None:
        """Calling this again does nothing."""
        if not (self.is_loaded or self._is_stopped):
            self.last_used = time.monotonic()
            # At size 0, requests that were accepted before still need a worker.
            self._group.resize(min(1, len(self._open_requests)) if self.size == 0 else self.size)
            self._on_change([])

    def demand(self) -> None:
        """Have the model loaded, if it is not. That may have to wait for another to be unloaded."""
        if not (self.is_loaded or self._is_stopped):
            self._request_start(self)

    def scale(self, size: int | None) -> None:
        """Workers that are no longer wanted finish their work. At 0, new requests are refused."""
        self.size, self._unloads_when_idle = size, False
        if size == 0:
            self.unload_when_idle()
        elif self.is_loaded and not self._is_stopped:
            self._group.resize(size)
            self._on_change([])
        else:
            self.demand()
        self._changed.set()

    def unload(self) -> None:
        """End the workers once they have finished their work. The next request starts new ones."""
        self._loads_on_demand = self._waits_for_load = True
        self._unloads_when_idle = self.size == 0
        if not self._is_stopped:
            self._group.resize(0)

    def unload_when_idle(self) -> None:
        """Like `unload`, but requests whose bodies are still arriving get these workers too."""
        self._unloads_when_idle = True
        if not self._open_requests:
            self.unload()

    async def scaled(self) -> None:
        """Wait for the workers to number `size`, or raise the `SetupError` of a failed load."""
        group = self._group

        def has_settled() -> bool:
            if self.size == 0:
                return self._is_stopped or not self.has_processes
            self.demand()
            is_whole = 0 < group.size == len(group.workers) and not group.is_shrinking
            return is_whole or self._is_stopped or bool(group.load_error and self.is_loaded)

        self._unloads_when_idle = self.size == 0
        self._waiters += 1
        try:
            await self._wait_until(has_settled)
        finally:
            self._waiters -= 1
        if group.load_error and self.size != 0:
            raise SetupError(str(group.load_error))

    async def loaded(self) -> ModelInfo:
        """Wait for every worker, or raise the `SetupError` that kept one from loading."""
        await self.scaled()
        if not self.info:
            raise SetupError("It was scaled to 0 workers.")
        return self.info

    def reload_timeout(self, timeout: float) -> float | None:
        """The time limit for loading a new version, or None if this one never loaded."""
        return self._group.reload_timeout(timeout) if self.info else None

    def change_chunk_settings(self, limits: dict[str, Any]) -> None:
        """For `tune`: change the chunk limits of idle workers. A restart undoes this."""
        self.settings = self.admission.settings = replace(self.settings, **limits)
        for worker in self.workers:
            worker.send(ChangeSettings(limits))

    async def drain(self) -> None:
        """Wait for the open requests, each of which ends by its deadline."""
        while self._open_requests:
            await asyncio.sleep(0.05)

    def abort_requests(self) -> None:
        """Fail the open requests, and make `stop` kill the workers at once."""
        self._group.stop_waiting_for_exits()
        for request in self._open_requests:
            request.abort(NotReady("the server was told to stop at once"))

    async def stop(self) -> None:
        self._is_stopped = True
        await self._group.stop()
        self._group.load_error = SetupError("It was stopped.")
        self._changed.set()

    @property
    def info(self) -> ModelInfo | None:
        return self._group.info

    @property
    def workers(self) -> list[WorkerHandle]:
        """Those that can take work now."""
        size = self._group.size
        return [each for each in self._group.workers.values() if each.slot < size and each.is_open]

    @property
    def label(self) -> str:
        """What logs and metrics call it. A version that is not the default has NAME/VERSION."""
        return self._group.name

    @label.setter
    def label(self, label: str) -> None:
        self._group.name = label

    @property
    def ready(self) -> bool:
        can_load = self._loads_on_demand and not self._group.load_error
        return self.size != 0 and (bool(self.workers) or can_load)

    @property
    def is_loaded(self) -> bool:
        """Whether workers are running or starting, and are meant to stay."""
        return self._group.size > 0

    @property
    def has_processes(self) -> bool:
        return self.is_loaded or self._group.is_shrinking

    @property
    def is_idle(self) -> bool:
        return not (self._open_requests or self._waiters)

    @property
    def is_called(self) -> bool:
        """Whether another model's `surehand.call` is waiting for this one."""
        return any(request.callers for request in self._open_requests)

    @property
    def is_starting(self) -> bool:
        return not self.info and not self._group.is_failing

    @property
    def is_broken(self) -> bool:
        """Whether the model loaded once, and now cannot."""
        return bool(self.info) and self._group.is_failing

    async def _call_model(self, caller: InflightRequest, call: StartCall) -> list[Any]:
        """Run a handler's `surehand.call`, as one more request to the other model's pool."""
        if not self._find_pool:
            raise UnknownModel(NO_OTHER_MODELS)
        pool, callers = self._find_pool(call.model), (*caller.callers, self.label)
        check_no_cycle(callers, pool.label)
        deadline = min(caller.deadline, time.monotonic() + pool.settings.timeout)
        with pool.open_request(caller.stats.begin_call(), deadline) as request:
            request.callers = callers
            pool.check_capacity()
            await pool.model_info()
            return await pool.submit(
                call.items, call.parameters, item_label=CALL_LABEL, request=request
            )

    def _dispatch(self, whole: Shard) -> None:
        """Split a large shard among the workers. A small one goes to the least busy."""
        if whole.request.is_settled:
            return
        if not (shard := self._group.recovery.refuse_crashing_inputs(whole)):
            return
        workers = self._workers_for(shard)
        if not workers:
            self._pending_shards[shard] = None
            self.demand()
            if self._group.is_failing:
                shard.request.fail(self._not_ready())
            return
        count = len(shard.positions)
        if count <= self.settings.max_batch_size:
            workers[0].assign(shard)
            return
        size = max(self.settings.max_batch_size, math.ceil(count / len(workers)))
        parts = [shard]
        if size < count:
            parts = shard.split([shard.positions[at : at + size] for at in range(0, count, size)])
        for worker, part in zip(workers, parts):
            worker.assign(part)

    def _workers_for(self, shard: Shard) -> list[WorkerHandle]:
        workers, slot = self.workers, shard.quarantine_slot
        if len(workers) == 1 and slot is None:
            return workers
        workers.sort(key=lambda worker: worker.items_held)
        if slot is not None and slot < self._group.size and not self._group.failed_loads[slot]:
            # The item waits for that slot's new worker, so that it cannot kill a healthy one too.
            return [worker for worker in workers if worker.slot == slot]
        chunk_seconds = self.admission.seconds_per_item * self.settings.max_batch_size
        stall_limit = max(_MIN_STALL_SECONDS, 2 * chunk_seconds * len(workers))
        healthy = [
            worker
            for worker in workers
            if not worker.quarantined_held and worker.stalled_seconds < stall_limit
        ]
        return healthy or workers

    def _on_change(self, to_run_again: list[Shard]) -> None:
        if self.info:
            self.settings = self.admission.settings = self.info.settings
            if self.info.interface.streams:
                self.admission.stream_places = self._group.size * self.settings.max_batch_size
        if self.workers:
            self._loads_on_demand = False
            self.last_used = time.monotonic()
        shards, self._pending_shards = [*to_run_again, *self._pending_shards], {}
        for shard in sorted(shards, key=run_order):
            self._dispatch(shard)
        self._changed.set()

    def _on_update(self, update: Update) -> None:
        self.admission.seconds_per_item = update.seconds_per_item / (len(self._group.workers) or 1)
        for name, value, label in update.measurements:
            self._metrics.measure(Metric[name], value, label)
        for sample in update.samples:
            self._metrics.record(sample)
        # A burst is admitted before its first chunks show how slow the work is. Now that they
        # have, refuse the newest requests until the rest can finish in time.
        since = time.monotonic() - _RECHECK_SECONDS
        for request in reversed(self._queued_requests):
            if request.stats.arrival < since or request.stats.started:
                break
            if not request.is_settled and not request.fail_if_late():
                break

    def _on_close(self, request: InflightRequest, error: RequestError | None) -> None:
        self._open_requests.remove(request)
        self.last_used = time.monotonic()
        request.stats.end(self.label, error or request.streamed_error, self._metrics.measure)
        if self._unloads_when_idle:
            self.unload_when_idle()

    def _not_ready(self) -> NotReady:
        if self._group.load_error:
            return not_loaded(self._group.load_error, self.settings.error_details)
        return NotReady("the model is still loading. Wait until /ping answers 200")

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
