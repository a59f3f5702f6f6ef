"""Keeping a model's workers alive."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from surehand.core.engine.model_info import ModelInfo
from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger
from surehand.core.telemetry.metrics import Metric
from surehand.server.metrics import PrometheusMetrics
from surehand.workers.handle import WorkerHandle
from surehand.workers.ipc import LowerBudget, Update
from surehand.workers.launch import Launch
from surehand.workers.recovery import WorkerExit, recover
from surehand.workers.request import Shard

_TRIES_AT_RELOADING = 3  # In a row, before callers are told rather than kept waiting.
# The first pause and the longest, in seconds. Each doubles until a worker answers again.
_AFTER_A_DEATH = (0.1, 5)
_AFTER_A_FAILED_LOAD = (1, 60)
_SLOWER = 10


class WorkerGroup:
    def __init__(
        self,
        launch: Launch,
        workers: int | None,
        meters: PrometheusMetrics,
        on_change: Callable[[list[Shard]], None],
        on_update: Callable[[Update], None],
    ) -> None:
        """`on_change` is told when a worker comes or goes, and gets any work to run again.

        With no number of `workers`, the first one says how many to add.
        """
        self.links: dict[int, WorkerHandle] = {}
        self.report: ModelInfo | None = None
        self.failure: SetupError | None = None
        """Why the last load failed, unless one has succeeded since."""
        self.failed_loads: Counter[int] = Counter()
        """In a row, by slot."""
        self._launch = launch
        self._workers = workers
        self._meters = meters
        self._on_change = on_change
        self._on_update = on_update
        self._keepers: list[asyncio.Task[None]] = []
        self._lethal_loads: dict[int, float] = {}
        self._load_seconds = 0.0

    @property
    def slots(self) -> int:
        return len(self._keepers)

    @property
    def has_given_up(self) -> bool:
        """Whether it is no use to wait for a worker. The tries go on all the same."""
        tries = _TRIES_AT_RELOADING if self.report else 1
        failures = [self.failed_loads[slot] for slot in range(self.slots)]
        return bool(failures) and min(failures) >= tries

    def start(self) -> None:
        """Safe to call again."""
        self._grow(self._workers or 1)

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    def _grow(self, workers: int) -> None:
        while self.slots < workers:
            self._keepers.append(asyncio.ensure_future(self._keep(self.slots)))

    async def _keep(self, slot: int) -> None:
        idle_deaths = 0
        while True:
            try:
                has_answered = await self._live(WorkerHandle(slot))
            except Exception as error:
                self._note_failed_load(slot, error)
                await asyncio.sleep(_pause(self.failed_loads[slot], *_AFTER_A_FAILED_LOAD))
                logger.error("%s did not load, and is trying again. %s", self._meters.model, error)
            else:
                idle_deaths = 0 if has_answered else idle_deaths + 1
                await asyncio.sleep(_pause(idle_deaths, *_AFTER_A_DEATH))

    async def _live(self, link: WorkerHandle) -> bool:
        """One worker's life. Returns whether it answered anything."""
        # A first load may take any time. One that takes far longer than before has hung.
        report = self.report
        limit = max(report.settings.timeout, _SLOWER * self._load_seconds) if report else None
        try:
            death = await link.live(
                self._launch, partial(self._welcome, link), self._on_update, limit
            )
        finally:
            self.links.pop(link.slot, None)
        self._note_death(death)
        return link.has_answered

    def _welcome(self, link: WorkerHandle, report: ModelInfo) -> None:
        self.report, self.failure, self.failed_loads[link.slot] = report, None, 0
        self.links[link.slot] = link
        self._load_seconds = time.monotonic() - link.born
        if link.slot in self._lethal_loads:
            link.send(LowerBudget(self._lethal_loads.pop(link.slot)))
        self._meters.measure(Metric.LOADS_TOTAL, 1, "ok")
        self._grow(self._workers or report.workers)
        self._on_change([])

    def _note_failed_load(self, slot: int, error: Exception) -> None:
        self.failure = SetupError(str(error) if isinstance(error, SetupError) else summarize(error))
        self.failed_loads[slot] += 1
        self._meters.measure(Metric.LOADS_TOTAL, 1, "failed")
        self._on_change([])

    def _note_death(self, death: WorkerExit) -> None:
        self._meters.measure(Metric.RESTARTS_TOTAL, 1, death.ending.cause)
        if death.ending.cause == "killed" and len(death.last_call.items) > 1:
            # The kernel raises no MemoryError: it kills.
            self._lethal_loads[death.slot] = death.last_call.load
        self._on_change(recover(self._meters.model, death))


def _pause(failures: int, first: float, longest: float) -> float:
    return min(first * 2.0 ** min(failures - 1, 20), longest) if failures else 0
