"""Keeping a model's workers running: each slot starts a new worker when its last one exits."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from surehand.core.engine.model_info import ModelInfo
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger
from surehand.core.telemetry import Measure, Metric
from surehand.workers.calls import RunCall
from surehand.workers.handle import WorkerHandle
from surehand.workers.ipc import PostponeAudit, Update
from surehand.workers.launch import Launcher
from surehand.workers.recovery import REMEMBER_SECONDS, RecoveryPolicy, WorkerExit
from surehand.workers.request import Shard

# After this many failed reloads in a row, callers get a 503 instead of waiting for a worker.
_MAX_FAILED_RELOADS = 3
# The first and the longest backoff, in seconds. Each doubles until a worker answers again.
_BACKOFF_AFTER_EXIT = (0.1, 5)
_BACKOFF_AFTER_FAILED_LOAD = (1, 60)
_SHRINK_POLL_SECONDS = 0.02
_RELOAD_SLOWDOWN = 10  # A reload that takes this many times as long as the last load has hung.


class WorkerGroup:
    def __init__(
        self,
        name: str,
        launch: Launcher,
        measure: Measure,
        on_change: Callable[[list[Shard]], None],
        on_update: Callable[[Update], None],
        run_call: RunCall,
    ) -> None:
        """`on_change` is called when a worker comes or goes, with any shards to run again."""
        self.name = name
        self.size = 0
        """How many slots there should be. Those above it end once their work is done."""
        self.workers: dict[int, WorkerHandle] = {}
        """Those that have loaded the model, by slot."""
        self.info: ModelInfo | None = None
        self.load_error: SetupError | None = None
        """Why the last load failed, unless one has succeeded since."""
        self.failed_loads: Counter[int] = Counter()
        """How many loads in a row have failed in each slot."""
        self.recovery = RecoveryPolicy(name, measure)
        self._launch = launch
        self._counts_gpus = False
        self._measure = measure
        self._on_change = on_change
        self._on_update = on_update
        self._run_call = run_call
        self._slot_tasks: dict[int, asyncio.Task[None]] = {}
        self._ending: set[asyncio.Task[None]] = set()
        self._shrinking: asyncio.Task[None] | None = None
        self._stop_at_once = asyncio.Event()
        self._load_seconds = 0.0

    @property
    def is_shrinking(self) -> bool:
        return self._shrinking is not None

    @property
    def is_failing(self) -> bool:
        """Whether so many loads have failed that callers should not wait. The retries go on."""
        limit = _MAX_FAILED_RELOADS if self.info else 1
        if not self.size or self.failed_loads[0] < limit:  # Every request asks, so this is first.
            return False
        return all(self.failed_loads[slot] >= limit for slot in range(self.size))

    def reload_timeout(self, timeout: float) -> float:
        """The seconds after which a later load has hung. A first load may take any time."""
        return max(timeout, _RELOAD_SLOWDOWN * self._load_seconds)

    def resize(self, size: int | None) -> None:
        """With None, one worker starts, and says how many more to add once it has seen the GPUs."""
        self._counts_gpus = size is None
        if not self.size and size != 0:
            self.failed_loads.clear()
        self.size = (self.info.workers if self.info else 1) if size is None else size
        if self.size and not any(self.failed_loads[slot] for slot in range(self.size)):
            self.load_error = None  # It is of an earlier start, or of a slot that is to end.
        self._grow()
        if len(self._slot_tasks) > self.size and not self._shrinking:
            self._shrinking = asyncio.ensure_future(self._shrink())

    def stop_waiting_for_exits(self) -> None:
        """From now on, `stop` kills the workers without letting them exit by themselves."""
        self._stop_at_once.set()

    async def stop(self) -> None:
        self.size = 0
        tasks = [*self._slot_tasks.values(), *filter(None, [self._shrinking])]
        for task in tasks:
            if task not in self._ending:  # A second cancellation would cut its clean-up short.
                self._ending.add(task)
                task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _grow(self) -> None:
        for slot in range(self.size):
            if slot not in self._slot_tasks:
                self._slot_tasks[slot] = asyncio.ensure_future(self._supervise(slot))

    async def _shrink(self) -> None:
        while surplus := [slot for slot in self._slot_tasks if slot >= self.size]:
            busy = {slot for slot, worker in self.workers.items() if worker.items_held}
            ending = {slot: self._slot_tasks[slot] for slot in surplus if slot not in busy}
            if not ending:
                await asyncio.sleep(_SHRINK_POLL_SECONDS)
                continue
            for slot, task in ending.items():
                self.workers.pop(slot, None)
                task.cancel()
            self._ending.update(ending.values())
            await asyncio.wait(ending.values())
            for slot in ending:
                self._ending.remove(self._slot_tasks.pop(slot))
                del self.failed_loads[slot]
            self._grow()  # The size may have risen again meanwhile.
        self._shrinking = None
        self._on_change([])

    async def _supervise(self, slot: int) -> None:
        exits_without_answer = 0
        while True:
            worker = WorkerHandle(slot, self._stop_at_once, self._run_call)
            try:
                await self._run(worker)
            except Exception as error:
                self._on_failed_load(slot, error)
                await asyncio.sleep(_backoff(self.failed_loads[slot], *_BACKOFF_AFTER_FAILED_LOAD))
                logger.error("%s did not load, and is trying again. %s", self.name, error)
            else:
                exits_without_answer = 0 if worker.has_answered else exits_without_answer + 1
                await asyncio.sleep(_backoff(exits_without_answer, *_BACKOFF_AFTER_EXIT))

    async def _run(self, worker: WorkerHandle) -> None:
        load_timeout = self.reload_timeout(self.info.settings.timeout) if self.info else None
        try:
            worker_exit = await worker.run(
                self._launch, partial(self._on_ready, worker), self._on_update, load_timeout
            )
        finally:
            self.workers.pop(worker.slot, None)
        self._on_exit(worker_exit)

    def _on_ready(self, worker: WorkerHandle, info: ModelInfo) -> None:
        self.info, self.load_error, self.failed_loads[worker.slot] = info, None, 0
        self.workers[worker.slot] = worker
        self.recovery.needs_headers = info.interface.needs_headers
        self._load_seconds = worker.load_seconds = time.monotonic() - worker.started_at
        self._send_limits_to(worker)
        self._measure(Metric.LOADS_TOTAL, 1, "ok")
        if self._counts_gpus:
            self.resize(None)
        self._on_change([])

    def _on_failed_load(self, slot: int, error: Exception) -> None:
        if slot < self.size or not self.size:
            self.load_error = (
                error if isinstance(error, SetupError) else SetupError(summarize(error))
            )
        self.failed_loads[slot] += 1
        self._measure(Metric.LOADS_TOTAL, 1, "failed")
        self._on_change([])

    def _on_exit(self, worker_exit: WorkerExit) -> None:
        self._measure(Metric.RESTARTS_TOTAL, 1, worker_exit.reason.cause)
        to_run_again = self.recovery.recover(worker_exit)
        self._send_limits()
        asyncio.get_running_loop().call_later(REMEMBER_SECONDS + 1, self._send_limits)
        self._on_change(to_run_again)

    def _send_limits(self) -> None:
        for worker in self.workers.values():
            self._send_limits_to(worker)

    def _send_limits_to(self, worker: WorkerHandle) -> None:
        worker.send(self.recovery.chunk_limit())
        if self.recovery.audit_resumes_at:
            worker.send(PostponeAudit(self.recovery.audit_resumes_at))


def _backoff(failures: int, first: float, longest: float) -> float:
    return min(first * 2.0 ** min(failures - 1, 20), longest) if failures else 0
