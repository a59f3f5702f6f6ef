"""One model: letting requests in, and dealing them to its workers."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from surehand.core.engine.model_info import ModelInfo
from surehand.core.errors import NotReady, SetupError
from surehand.core.protocol.long_json import LONG
from surehand.core.protocol.messages import DecodedRequest
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.settings import Settings
from surehand.core.telemetry.metrics import Metric
from surehand.core.telemetry.request_stats import RequestStats
from surehand.server import own_meters
from surehand.server.metrics import PrometheusMetrics
from surehand.server.visit import Visit
from surehand.workers.admission import AdmissionController
from surehand.workers.group import WorkerGroup
from surehand.workers.handle import WorkerHandle
from surehand.workers.ipc import Update
from surehand.workers.launch import Launch
from surehand.workers.request import Order, Shard

_SECOND_THOUGHTS_SECONDS = 1
_LEAST_PATIENCE_SECONDS = 1  # With a worker that may have hung, before new work goes elsewhere.
_Reply = TypeVar("_Reply")


class WorkerPool:
    def __init__(self, name: str, launch: Launch, settings: Settings, hold_early: bool) -> None:
        """With `hold_early`, requests wait for the first load instead of getting a 503."""
        self.name = name
        self.settings = settings
        self._hold_early = hold_early
        self._backlog = AdmissionController(settings)
        self._meters = PrometheusMetrics(name)
        self._crew = WorkerGroup(
            launch, settings.workers, self._meters, self._on_change, self._on_update
        )
        self._changed = asyncio.Event()
        self._visits: set[Visit] = set()
        self._orders: dict[Order, None] = {}
        self._parked: dict[Shard, None] = {}
        """Work that waits for a worker, in order."""

    @property
    def ready(self) -> bool:
        return bool(self.open_links())

    @property
    def is_starting(self) -> bool:
        return not self._crew.report and not self._crew.has_given_up

    @property
    def is_broken(self) -> bool:
        """Whether it has served, and now cannot load."""
        return bool(self._crew.report) and self._crew.has_given_up

    @property
    def effective_settings(self) -> Settings:
        """With what the handler's class says, once it has loaded."""
        return self._backlog.settings

    @property
    def device(self) -> str:
        return self._crew.report.device if self._crew.report else ""

    @property
    def waiting_items(self) -> int:
        inside = sum(link.items_in_handler for link in self.open_links())
        return max(0, self._backlog.items - inside)

    def open_links(self) -> list[WorkerHandle]:
        return [link for link in self._crew.links.values() if link.is_open]

    def start(self) -> None:
        """Safe to call again."""
        self._crew.start()

    def show_gauges(self) -> None:
        self._meters.show(
            queue_items=lambda: self._backlog.items,
            queue_bytes=lambda: self._backlog.bytes,
            workers_ready=lambda: len(self.open_links()),
        )

    async def loaded(self) -> ModelInfo:
        """Wait for every worker, or raise the error that stopped one from loading."""
        crew = self._crew
        await self._until(lambda: bool(crew.failure) or len(crew.links) == crew.slots)
        if crew.failure or not crew.report:
            raise SetupError(str(crew.failure))
        return crew.report

    async def drained(self) -> None:
        """Wait for the open requests, each of which ends by its deadline."""
        while self._visits:
            await asyncio.sleep(0.05)

    def abandon(self) -> None:
        for visit in self._visits:
            visit.cut_short(NotReady("the server was told to stop at once"))

    async def stop(self) -> None:
        await self._crew.stop()
        self._crew.failure = SetupError("It was stopped.")
        self._changed.set()

    def visit(self, stats: RequestStats) -> Visit:
        return Visit(stats, self._backlog, self._meters, self._visits)

    def check_room(self) -> None:
        """Refuse what cannot get in, before any time goes into reading it."""
        self.start()
        if self._crew.has_given_up or not (self._crew.report or self._hold_early):
            raise self._not_ready()
        self._backlog.check_items(1)

    async def answer(
        self, visit: Visit, decode: Callable[[ModelMetadata], DecodedRequest[_Reply]]
    ) -> _Reply:
        await self._until(lambda: not self.is_starting)
        report = self._crew.report
        if not report:
            raise self._not_ready()
        model = ModelMetadata(self.name, report.settings, report.interface)
        call = await _apply(decode, model, visit.bytes)
        count = visit.stats.items = len(call.items)
        self._backlog.check_items(count)
        order = Order(call, visit, self._backlog)
        return await _apply(call.reply, await self._run(order), order.answer_bytes)

    async def _run(self, order: Order) -> list[Any]:
        self._orders[order] = None
        try:
            self._deal(Shard(order, range(len(order.call.items))))
            return await order.outcome
        finally:
            for piece in order.pieces:
                self._parked.pop(piece, None)
                for link in self._crew.links.values():
                    link.withdraw(piece)
            order.close()
            del self._orders[order]

    def _deal(self, piece: Shard) -> None:
        """A large piece is shared among the workers, the least busy first."""
        links = self._links_for(piece)
        if not links:
            self._parked[piece] = None
            if self._crew.has_given_up:
                piece.order.fail(self._not_ready())
            return
        count = len(piece.positions)
        share = max(self._backlog.settings.max_batch_size, math.ceil(count / len(links)))
        parts = [piece]
        if share < count:
            parts = piece.divide(
                [piece.positions[at : at + share] for at in range(0, count, share)]
            )
        for link, part in zip(links, parts):
            link.give(part)

    def _links_for(self, piece: Shard) -> list[WorkerHandle]:
        links = sorted(self.open_links(), key=lambda link: link.items_held)
        slot = piece.suspected_at
        if slot is not None and not self._crew.failed_loads[slot]:
            # It waits for the new worker there, so that one input never ends a healthy second one.
            return [link for link in links if link.slot == slot]
        chunk_seconds = self._backlog.seconds_per_item * self._backlog.settings.max_batch_size
        patience = max(_LEAST_PATIENCE_SECONDS, 2 * chunk_seconds * len(links))
        sound = [each for each in links if not each.suspects_held and each.still_seconds < patience]
        return sound or links

    def _on_change(self, to_run_again: list[Shard]) -> None:
        if self._crew.report:
            self._backlog.settings = self._crew.report.settings
        waiting, self._parked = [*to_run_again, *self._parked], {}
        # Suspects go last, since one of them may end the worker again.
        for piece in sorted(waiting, key=_place_in_line):
            self._deal(piece)
        self._changed.set()

    def _on_update(self, update: Update) -> None:
        self._backlog.seconds_per_item = update.seconds_per_item / len(self._crew.links)
        for name, value in update.measurements:
            self._meters.measure(Metric[name], value)
        for sample in update.samples:
            own_meters.record(sample)
        # A flood gets in before its first chunks show how slow the work is.
        since = time.monotonic() - _SECOND_THOUGHTS_SECONDS
        for order in reversed(self._orders):
            if order.stats.arrival < since or order.stats.started:
                break
            if not order.outcome.done() and order.is_still_in_time():
                break

    def _not_ready(self) -> NotReady:
        if self._crew.failure:
            return NotReady(f"the model did not load. {self._crew.failure}")
        return NotReady("the model is still loading. Wait until /ping answers 200")

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


async def _apply(function: Callable[[Any], _Reply], argument: object, size: int) -> _Reply:
    """On a thread if there are many bytes to go through, so that probes go on."""
    return await asyncio.to_thread(function, argument) if size >= LONG else function(argument)


def _place_in_line(piece: Shard) -> tuple[bool, float]:
    return piece.suspected_at is not None, piece.order.deadline
