"""A model's workers: keeping them alive, and dealing requests to them."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from surehand.engine.job import Job
from surehand.engine.report import Report
from surehand.errors import TOO_LATE, DeadlineExceeded, NotReady, QueueFull, SetupError
from surehand.logs import logger
from surehand.protocol.long_json import LONG
from surehand.protocol.messages import Call
from surehand.protocol.v2 import Endpoint
from surehand.server.launch import Launch
from surehand.server.link import Link
from surehand.settings import Settings

_LONGEST_PAUSE_SECONDS = 30
_MANY = 128
_Reply = TypeVar("_Reply")


class Pool:
    def __init__(self, name: str, launch: Launch, settings: Settings, hold_early: bool) -> None:
        """With `hold_early`, requests wait for the first load instead of getting a 503."""
        self.name = name
        self.settings = settings
        self.report: Report | None = None
        self._launch = launch
        self._hold_early = hold_early
        self._links: list[Link] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._changed = asyncio.Event()
        self._failure: SetupError | None = None
        self._items_queued = 0

    @property
    def ready(self) -> bool:
        return any(link.is_open for link in self._links)

    def start(self) -> None:
        """Safe to call again. With no `workers` setting, the first worker says how many to add."""
        self._grow(self.settings.workers or 1)

    async def loaded(self) -> Report:
        """Wait for every worker, or raise the error that stopped one from loading."""
        await self._until(lambda: bool(self._failure) or len(self._links) == len(self._keepers))
        if self._failure or not self.report:
            raise SetupError(str(self._failure))
        return self.report

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def answer(
        self, decode: Callable[[Endpoint], Call[_Reply]], arrival: float, size: int
    ) -> _Reply:
        """`size` is in bytes. A long request is decoded on a thread, so that probes go on."""
        self.start()
        deadline = arrival + self.settings.timeout
        if not self.report and self._hold_early:
            await self._await_worker(deadline)
        if not self.report:
            raise NotReady("the model is still loading. Wait until /ping answers 200")
        self._check_room(1)
        model = Endpoint(self.name, self.report.settings, self.report.interface)
        call = await asyncio.to_thread(decode, model) if size >= LONG else decode(model)
        count = len(call.items)
        self._check_room(count)
        self._items_queued += count
        try:
            await self._await_worker(deadline)
            answers = await self._run(call, deadline, model.settings.max_batch_size)
        finally:
            self._items_queued -= count
        return (
            await asyncio.to_thread(call.reply, answers) if count >= _MANY else call.reply(answers)
        )

    def _check_room(self, count: int) -> None:
        limit = self.settings.max_queue
        if self._items_queued and self._items_queued + count > limit:
            raise QueueFull(f"the queue is full (max_queue is {limit:,}). Try again")

    async def _await_worker(self, deadline: float) -> None:
        if self.ready:
            return
        try:
            settled = self._until(lambda: self.ready or bool(self._failure))
            await asyncio.wait_for(settled, deadline - time.monotonic())
        except asyncio.TimeoutError:
            raise DeadlineExceeded("the request ran out of time while the model loaded") from None
        if not self.ready:
            raise NotReady(f"the model did not load. {self._failure}")

    async def _run(self, call: Call[Any], deadline: float, least_share: int) -> list[Any]:
        """A large request is shared among the workers, the least busy first."""
        links = sorted(
            (each for each in self._links if each.is_open), key=lambda each: each.items_in_flight
        )
        share = max(least_share, math.ceil(len(call.items) / len(links)))
        parts = [
            link.submit(
                Job(call.items[at : at + share], call.parameters, deadline, call.item_label, at)
            )
            for link, at in zip(links, range(0, len(call.items) or 1, share))
        ]
        try:
            done, late = await asyncio.wait(
                parts, timeout=deadline - time.monotonic(), return_when=asyncio.FIRST_EXCEPTION
            )
        finally:
            for part in parts:
                part.cancel()
        for error in [part.exception() for part in parts if part in done]:
            if error:
                raise error
        if late:
            raise DeadlineExceeded(TOO_LATE)
        return [answer for part in parts for answer in part.result()]

    def _grow(self, workers: int) -> None:
        while len(self._keepers) < workers:
            self._keepers.append(asyncio.ensure_future(self._keep(len(self._keepers))))

    async def _keep(self, slot: int) -> None:
        pause = 0.5
        while True:
            link = Link()
            try:
                end = await link.live(self._launch, slot, partial(self._welcome, link))
            except (SetupError, OSError) as error:
                self._failure = SetupError(str(error))
                self._changed.set()
                pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)
                await asyncio.sleep(pause)
                logger.error("%s did not load, and is trying again. %s", self.name, error)
            else:
                logger.error("Replacing worker %d of %s: %s.", slot, self.name, end)
                pause = 0.5
            finally:
                if link in self._links:
                    self._links.remove(link)

    def _welcome(self, link: Link, report: Report) -> None:
        self.report, self._failure = report, None
        self._links.append(link)
        self._grow(self.settings.workers or report.workers)
        self._changed.set()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()
