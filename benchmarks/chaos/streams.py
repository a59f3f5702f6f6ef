"""A run of streams, in which each caller checks every piece that it gets."""

from __future__ import annotations

import asyncio
import json
import random
import sys
import time
from collections import Counter
from typing import Any, NamedTuple

from benchmarks.chaos.client import LOST, connect, read_body, read_events, read_head
from benchmarks.chaos.plan import DEADLY
from benchmarks.chaos.run import MOST_PRINTED, kill_worker, wait_until
from benchmarks.chaos.target import WORKERS, Target

HANDLERS = ("OneByOne", "Batched")
CALLERS = 32
ENDLESS = 10**12
# Together these exceed the kernel's buffers, so that the server has to pause the stream.
SLOW_PIECES, SLOW_WIDTH = 300, 30_000
SLOW_SECONDS = 1

FAULTS = (
    "hangs",
    "crashes that an input caused",
    "workers killed from outside",
    "callers who left",
    "slow readers",
)
OUTCOMES = (
    "pieces checked",
    "whole streams",
    "right joined answers",
    "bad items failed",
    "good streams ended by an error event",
    "requests failed in a dead worker's batch",
    "connections cut by TorchServe",
)
FORBIDDEN = (
    "wrong, repeated or skipped pieces",
    "streams cut short with no error",
    "wrong joined answers",
    "good items failed without cause",
    "unanswered",
    "workers with streams never released",
    "unclean stops",
    "processes left",
    "files left",
)
ROWS = ("requests", "seconds", "loads", *FAULTS, *OUTCOMES, *FORBIDDEN)


class Item(NamedTuple):
    fate: str
    token: str
    length: int
    width: int

    def piece(self, number: int) -> str:
        return f"{self.token}/{number};".rjust(self.width)


class StreamRun:
    def __init__(self, target: Target, requests: int, rounds: int, seed: int, is_built_in: bool):
        self.counts: Counter[str] = Counter(requests=requests)
        self._target, self._seed, self._is_built_in = target, seed, is_built_in
        self._numbers = iter(range(requests))
        kinds = [*DEADLY, "kill_worker", "spoil", "slow", "slow"] * rounds
        random.Random(seed).shuffle(kinds)
        gap = requests // (len(kinds) + 1)
        self._planned = {turn * gap: kind for turn, kind in enumerate(kinds, 1)}

    async def run(self) -> Counter[str]:
        target, counts, started = self._target, self.counts, time.monotonic()
        await asyncio.gather(*(self._call_until_done() for _ in range(CALLERS)))
        counts["seconds"] = round(time.monotonic() - started)
        await wait_until(lambda: len(target.workers()) == WORKERS)
        await wait_until(lambda: not target.busy_workers(), seconds=10)
        counts["workers with streams never released"] = len(target.busy_workers())
        counts["loads"], counts["hangs"] = len(target.events("load")), len(target.events("hang"))
        counts["crashes that an input caused"] = len(target.events(*DEADLY)) - counts["hangs"]
        counts.update(target.stop())
        return counts

    async def _call_until_done(self) -> None:
        for number in self._numbers:
            rng, planned = random.Random(f"{self._seed}.{number}"), self._planned.get(number)
            caller = rng.choices(["reads", "joins", "leaves"], [85, 7, 8])[0]
            fates = rng.choices(["ok", "raise"], [98, 2], k=rng.choice([1, 1, 1, 3]))
            items = [
                Item(fate, f"{number}.{index}", rng.randrange(20), 0)
                for index, fate in enumerate(fates)
            ]
            if planned == "kill_worker":
                killed = await kill_worker(self._target, number)
                self.counts["workers killed from outside"] += killed
            elif planned == "slow":
                caller, items = "slow", [Item("ok", str(number), SLOW_PIECES, SLOW_WIDTH)]
            elif planned:
                caller, items[0] = "reads", items[0]._replace(fate=planned)
            elif caller == "leaves":  # TorchServe does not tell a worker, so its stream must end.
                items[0] = items[0]._replace(length=ENDLESS if self._is_built_in else 40)
            try:
                await self._call(items, caller)
            except LOST as error:
                self._complain("unanswered", items, repr(error))

    async def _call(self, items: list[Item], caller: str) -> None:
        body = json.dumps([":".join(map(str, item)) for item in items])
        accept = "application/json" if caller == "joins" else "text/event-stream"
        async with connect(self._target.server.url) as (reader, writer):
            writer.write(
                f"POST /predictions/{self._target.server.name} HTTP/1.1\r\nHost: localhost\r\n"
                f"Accept: {accept}\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            status, head = await read_head(reader)
            if status != 200:
                self._judge_refusal(items, await read_body(reader, head))
            elif caller == "joins":
                self._judge_joined(items, await read_body(reader, head))
            else:
                if caller == "slow":
                    self.counts["slow readers"] += 1
                    await asyncio.sleep(SLOW_SECONDS)
                await self._follow(items, read_events(reader), leaves=caller == "leaves")

    def _judge_refusal(self, items: list[Item], reply: dict[str, Any]) -> None:
        if any(item.fate != "ok" for item in items):
            self.counts["bad items failed"] += 1
        elif not self._is_built_in and reply.get("message") == "Worker died.":
            self.counts["requests failed in a dead worker's batch"] += 1
        else:
            self._complain("good items failed without cause", items, reply)

    def _judge_joined(self, items: list[Item], reply: list[str]) -> None:
        whole = ["".join(map(item.piece, range(item.length))) for item in items]
        if reply == whole and all(item.fate == "ok" for item in items):
            self.counts["right joined answers"] += 1
        else:
            self._complain("wrong joined answers", items, reply)

    async def _follow(self, items: list[Item], events: Any, leaves: bool) -> None:
        got, errors, is_done = [0] * len(items), {}, False
        try:
            async for event in events:
                if is_done or event == "[DONE]":
                    is_done = event == "[DONE]" and not is_done
                elif "error" in event:
                    for index in [event["index"]] if "index" in event else range(len(items)):
                        errors.setdefault(index, event)
                elif self._is_next(event, items, got) and event["index"] not in errors:
                    got[event["index"]] += 1
                    self.counts["pieces checked"] += 1
                else:
                    self._complain("wrong, repeated or skipped pieces", items, event)
                    return
                if leaves and sum(got) >= 3:
                    self.counts["callers who left"] += 1
                    return
        except (ConnectionError, EOFError):
            if self._is_built_in:
                raise
            self.counts["connections cut by TorchServe"] += 1
            if not is_done:
                return
        if not is_done:
            self._complain("streams cut short with no error", items, "no [DONE] at the end")
        for index, item in enumerate(items):
            self._judge_end(item, got[index], errors.get(index))

    def _is_next(self, event: dict[str, Any], items: list[Item], got: list[int]) -> bool:
        index = event["index"]
        is_due = index in range(len(items)) and got[index] < items[index].length
        return is_due and event["piece"] == items[index].piece(got[index])

    def _judge_end(self, item: Item, got: int, error: dict[str, Any] | None) -> None:
        if not error:
            if item.fate == "ok" and got == item.length:
                self.counts["whole streams"] += 1
            else:
                self._complain("streams cut short with no error", item, f"{got} pieces")
        elif item.fate != "ok":
            self.counts["bad items failed"] += 1
        elif got and _is_shared_fault(error, item):
            self.counts["good streams ended by an error event"] += 1
        else:  # An item that has sent nothing must run again.
            self._complain("good items failed without cause", item, f"{got} pieces, {error}")

    def _complain(self, row: str, subject: object, detail: object) -> None:
        self.counts[row] += 1
        if self.counts[row] <= MOST_PRINTED:
            print(f"{row}: {subject}: {str(detail)[:300]}", file=sys.stderr)


def _is_shared_fault(error: dict[str, Any], item: Item) -> bool:
    if error["code"] == "slow_reader":
        return item.width == SLOW_WIDTH
    causes = ("SpoiledStep", "ran past chunk_timeout")
    return error["code"] == "worker_died" or any(each in error["error"] for each in causes)


def complaints(result: Counter[str]) -> list[str]:
    return [
        *(f"{row}: {result[row]:,}" for row in FORBIDDEN if result[row]),
        *(f"{row}: none, so that fault was not tested" for row in FAULTS if not result[row]),
    ]
