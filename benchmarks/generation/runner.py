"""Starts a model's servers together, and measures each while the others are paused."""

from __future__ import annotations

import asyncio
import shlex
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.compare.servers import ProcessTree
from benchmarks.generation import callers
from benchmarks.generation.models import NEW_TOKENS, Reference
from benchmarks.generation.report import Row
from benchmarks.generation.servers import Entrant, Files
from surehand.core.devices.resources import usable_cores

WORKLOADS = ("lone", "first", "crowd")
_SERIAL_ANSWERS = 5
_WARM_UP = "Count to ten."


class Running(NamedTuple):
    entrant: Entrant
    route: callers.Completions | callers.Predictions
    tree: ProcessTree


@contextmanager
def started(
    entrants: dict[str, Entrant], files: Files, rows: dict[str, Row]
) -> Iterator[dict[str, Running]]:
    """Yield the servers that came up, paused. The row of any other says why it did not."""
    servers = {}

    def start(name: str) -> None:
        entrant = entrants[name]
        try:
            server, route = stack.enter_context(entrant.start(files, shlex.split(entrant.flags)))
            asyncio.run(_warm_up(route, 1 if entrant.is_serial else 4))
        except (AssertionError, RuntimeError, OSError, callers.Failed) as error:
            print(f"{entrant.title}: {str(error)[-1000:]}", file=sys.stderr)
            rows[name].failure = str(error).strip().splitlines()[-1][:300]
            return
        servers[name] = Running(entrant, route, tree := ProcessTree(server.process.pid))
        stack.callback(tree.resume)  # A paused process cannot shut down.
        tree.pause()

    with ExitStack() as stack:
        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(start, entrants))
        yield {name: servers[name] for name in entrants if name in servers}


async def _warm_up(route: callers.Completions | callers.Predictions, count: int) -> None:
    async with callers.calling(route) as caller:
        await callers.share(caller, [_WARM_UP] * count, 2, count)


@dataclass
class Plan:
    reference: Reference
    workloads: list[str]
    lone_requests: int

    def measure(self, server: Running, row: Row) -> None:
        server.tree.resume()
        try:
            asyncio.run(self._measure(server, row))
        except callers.Failed as error:
            row.failure = str(error)
        finally:
            server.tree.pause()

    async def _measure(self, server: Running, row: Row) -> None:
        prompts = self.reference.prompts
        async with callers.calling(server.route) as caller:
            # This waits for any work that an earlier round abandoned.
            await caller.answer(_WARM_UP, 2)
            if "lone" in self.workloads:
                work = await callers.share(caller, prompts[: self.lone_requests], NEW_TOKENS, 1)
                row.add("lone", self._count(work, row) / work.seconds)
            if "crowd" in self.workloads:
                enough = _SERIAL_ANSWERS if server.entrant.is_serial else None
                before = server.tree.cpu_seconds()
                work = await callers.share(caller, prompts, NEW_TOKENS, callers.CALLERS, enough)
                cpu_seconds, tokens = server.tree.cpu_seconds() - before, self._count(work, row)
                row.add("crowd", tokens / work.seconds)
                row.add("crowd_cpu", tokens / cpu_seconds)
            if "first" in self.workloads and server.entrant.streams:
                longest = sorted(prompts, key=lambda each: -len(self.reference.answers[each]))
                running = longest[: callers.RUNNING_STREAMS]
                newcomers = [each for each in prompts if each not in running][:7]
                for column, others in (("first_alone", []), ("first_beside", running)):
                    waits = await callers.first_token_waits(caller, newcomers, others)
                    row.add(column, 1000 * statistics.median(waits))

    def _count(self, work: callers.Work, row: Row) -> int:
        counts = self.reference.score(work.answers)
        row.count(counts)
        return counts["tokens"]
