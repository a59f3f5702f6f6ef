"""One run: the callers, the faults that no input causes, and the count of what happened."""

from __future__ import annotations

import asyncio
import itertools
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from benchmarks.chaos.client import LOST, Response, connect, encode, is_own_answer, read_response
from benchmarks.chaos.plan import CRASHING, DEADLY, Plan, Request
from benchmarks.chaos.target import DESCRIPTOR_LIMIT, WORKERS, Target

CALLERS = 64
PIPELINING_CALLERS = 4
PIPELINE_DEPTH = 10
REQUESTS_PER_CONNECTION = 200
FLOOD_ANSWERS = 200
FLOOD_PADDING = 10_000
IDLE_SECONDS = 75
STATUSES = {"hang": 504} | dict.fromkeys(["raise", "exhaust", *CRASHING], 500)
MOST_PRINTED = 5


class Run:
    def __init__(self, target: Target, plan: Plan) -> None:
        self.counts: Counter[str] = Counter()
        self.front_bytes: list[int] = []
        self.worker_bytes: list[int] = []
        self._target, self._plan = target, plan
        self._url, self._model = target.server.url, target.server.name
        self._numbers = iter(range(plan.requests))
        self._faults: list[asyncio.Task[None]] = []
        self._idle: list[asyncio.Task[None]] = []
        self._filling = asyncio.Lock()

    async def run(self) -> None:
        depths = [PIPELINE_DEPTH] * (PIPELINING_CALLERS if self._plan.is_built_in else 0)
        depths += [1] * (CALLERS - len(depths))
        await asyncio.gather(*map(self._call_until_done, depths))
        await asyncio.gather(*self._faults)
        for task in self._idle:
            task.cancel()
        await asyncio.gather(*self._idle, return_exceptions=True)

    async def _call_until_done(self, depth: int) -> None:
        unanswered: list[Request] = []
        while unanswered := unanswered or self._take(depth):
            try:
                await self._use_one_connection(unanswered, depth)
            except LOST as error:
                while unanswered:
                    self._complain("unanswered", unanswered.pop(), repr(error))

    async def _use_one_connection(self, unanswered: list[Request], depth: int) -> None:
        """Send `depth` requests at a time. End early, to see that new connections get in too."""
        async with connect(self._url) as (reader, writer):
            for _ in range(REQUESTS_PER_CONNECTION // depth):
                writer.write(b"".join(encode(each, self._model) for each in unanswered))
                self.counts["pipelined requests"] += max(0, len(unanswered) - 1)
                while unanswered:
                    response = await read_response(reader)
                    self._judge(unanswered.pop(0), response)
                    if response.is_last:
                        return
                unanswered += self._take(depth)

    def _take(self, count: int) -> list[Request]:
        requests = []
        for number in itertools.islice(self._numbers, count):
            if fault := self._plan.faults.get(number):
                self._faults.append(asyncio.ensure_future(getattr(self, f"_{fault}")(number)))
            if number % (self._plan.requests // 100) == 0:
                self.front_bytes.append(self._target.front_bytes())
                self.worker_bytes.append(self._target.worker_bytes())
            requests.append(self._plan.request(number))
        return requests

    def _judge(self, request: Request, response: Response) -> None:
        status, reply, _ = response
        expected = STATUSES.get(request.fate, 200)
        if (request.fate, status) == ("hang", 500) and "was killed" in reply.get("error", ""):
            expected = 500  # The run's own kills can strike each worker in which the item hangs.
        if status == 200:
            if expected == 200 and is_own_answer(request, reply):
                self.counts["right answers"] += 1
            else:
                self._complain("wrong answers", request, reply)
        elif not self._plan.is_built_in and reply.get("message") == "Worker died.":
            # TorchServe's front end says this only to the batch that the worker held.
            is_bad = expected != 200
            self.counts["bad requests failed" if is_bad else "failed in a dead worker's batch"] += 1
        elif status == 500 and "BrokenForGood" in reply.get("error", ""):
            self.counts["failed in a broken worker"] += 1
        elif expected == 200:
            self._complain("good requests failed", request, f"{status} {reply}")
        elif status != expected or (request.fate in DEADLY and not _names_culprit(request, reply)):
            self._complain("wrong errors", request, f"{status} {reply}")
        else:
            self.counts["bad requests failed"] += 1
            if request.fate in CRASHING:
                self._faults.append(asyncio.ensure_future(self._send_again(request)))

    def _complain(self, row: str, request: Request, detail: object) -> None:
        self.counts[row] += 1
        if self.counts[row] <= MOST_PRINTED:
            print(f"{row}: {request}: {detail}", file=sys.stderr)

    async def _send(self, request: Request) -> Response | None:
        try:
            async with connect(self._url) as (reader, writer):
                writer.write(encode(request, self._model))
                return await read_response(reader)
        except LOST as error:
            self._complain("unanswered", request, repr(error))
            return None

    async def _send_again(self, request: Request) -> None:
        """An input that crashed a worker must now be refused without reaching the handler."""

        def crashes() -> int:
            token = request.tokens[request.culprit]
            return sum(event.detail == token for event in self._target.events(*CRASHING))

        before = crashes()
        if not (response := await self._send(request)):
            return
        status, reply, _ = response
        if status == 500 and _names_culprit(request, reply) and crashes() == before:
            self.counts["crashing inputs sent again, and refused"] += 1
        else:
            self._complain("crashing inputs sent again, and not refused", request, reply)

    # `Plan.faults` names the methods below.

    async def _kill_worker(self, number: int) -> None:
        killed = await kill_worker(self._target, number)
        self.counts["workers killed from outside"] += killed

    async def _break_worker(self, number: int) -> None:
        self._target.order("break", number)

    async def _crash_worker(self, number: int) -> None:
        self._target.order("abort", number)

    async def _close_output(self, number: int) -> None:
        self._target.close_output()
        self.counts["requests after stdout and stderr closed"] = self._plan.requests - number

    async def _fill_temporary_folder(self, number: int) -> None:
        """Keep it full until a worker that started in that time has loaded, and run for a while."""
        target = self._target
        async with self._filling:
            await wait_until(lambda: len(target.workers()) == WORKERS)
            filling = asyncio.ensure_future(target.keep_temporary_folder_full())
            await asyncio.sleep(0)
            earlier = set(target.server.descendants())
            await self._kill_worker(number)
            if await wait_until(lambda: set(target.workers()) - earlier):
                self.counts["workers replaced while the temporary folder was full"] += 1
            else:
                self.counts["workers not replaced while the temporary folder was full"] += 1
            await asyncio.sleep(0.5)
            assert filling.cancel(), filling.exception()

    async def _flood(self, number: int) -> None:
        """Pipeline requests as fast as the server will read them, and leave after some answers."""
        first = self._plan.requests + number * FLOOD_ANSWERS
        requests = [Request(first + each, "v1", 1, "ok", 0) for each in range(FLOOD_ANSWERS)]
        content = b"".join(encode(each, self._model, FLOOD_PADDING) for each in requests)

        async def write_for_ever(writer: asyncio.StreamWriter) -> None:
            with suppress(*LOST):
                while not writer.is_closing():
                    writer.write(content)
                    await writer.drain()

        try:
            async with connect(self._url) as (reader, writer):
                self._faults.append(asyncio.ensure_future(write_for_ever(writer)))
                for request in requests:
                    self._judge(request, await read_response(reader))
                    self.counts["further requests in floods"] += 1
        except LOST as error:
            self._complain("unanswered", requests[0], f"a flood ended with {error!r}")

    async def _open_idle_connections(self, number: int) -> None:
        """Open more than the server has descriptors for, and then make one further request."""
        for each in range(DESCRIPTOR_LIMIT + 100):
            start = b"POST /predictions/model HTTP/1.1\r\n" if each % 2 else b""
            self._idle.append(asyncio.ensure_future(self._stay_idle(start)))
            await asyncio.sleep(0.001)
        request = Request(-number, "v1", 1, "ok", 0)
        if response := await self._send(request):
            self._judge(request, response)

    async def _stay_idle(self, start: bytes) -> None:
        try:
            async with asyncio.timeout(IDLE_SECONDS), connect(self._url) as (reader, writer):
                writer.write(start)
                await reader.read()
        except TimeoutError:
            self.counts[f"idle connections still open after {IDLE_SECONDS} s"] += 1
            return
        except LOST:
            pass
        self.counts["idle connections closed by the server"] += 1


async def kill_worker(target: Target, seed: int) -> bool:
    rng = random.Random(seed)
    if await wait_until(target.workers):
        with suppress(IndexError, psutil.NoSuchProcess):
            rng.choice(target.workers()).send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
            return True
    return False


def _names_culprit(request: Request, reply: Any) -> bool:
    return f"[{request.culprit}]: " in reply.get("error", "")


async def wait_until(condition: Callable[[], object], seconds: float = 30) -> bool:
    give_up_at = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up_at:
            return False
        await asyncio.sleep(0.1)
    return True
