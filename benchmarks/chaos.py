"""64 callers check their answers, while inputs raise, hang and crash, and workers are killed."""

from __future__ import annotations

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
from measuring import REPO, cpu_name

sys.path.append(str(REPO / "tests"))
from support.servers import HOSTS, is_running, serve

CALLERS = 64
DEADLY = {"hang": 504, "segfault": 500, "exit": 500, "kill": 500}
STATUSES = {"ok": 200, "bulky": 200, "raise": 500, "exhaust": 500, **DEADLY}
# The end of the run has no deaths, so that a leak in a worker would have time to show.
STORMY_SHARE = 0.75
MOST_GROWTH = 1.10
FAULTS = ("wrong answers", "good requests failed", "wrong errors", "unanswered", "processes left")


class Plan(NamedTuple):
    fates: list[str]
    """One for each request."""
    kills: set[int]
    """A worker is killed as each of these requests is sent."""


def make_plan(requests: int, deaths: int, seed: int) -> Plan:
    rng = random.Random(seed)
    fates = rng.choices(["ok", "bulky", "raise", "exhaust"], [985, 5, 8, 2], k=requests)
    places = rng.sample(range(int(requests * STORMY_SHARE)), deaths)
    kills = set()
    for turn, place in enumerate(places):
        if fate := [*DEADLY, None, None][turn % 6]:
            fates[place] = fate
        else:
            kills.add(place)
    return Plan(fates, kills)


class Run:
    def __init__(self, server: Any, host: str, plan: Plan, pids: Path, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.front_bytes: list[int] = []
        self.worker_bytes: list[int] = []
        self._server, self._host, self._plan, self._pids = server, host, plan, pids
        self._seed = seed
        self._numbers = iter(range(len(plan.fates)))

    async def call_until_done(self, session: aiohttp.ClientSession) -> None:
        for number in self._numbers:
            if number in self._plan.kills:
                self._kill_a_worker(random.Random(number))
            if number % (len(self._plan.fates) // 100) == 0:
                self._note_memory()
            try:
                verdict = await self._call(session, number)
            except (aiohttp.ClientError, asyncio.TimeoutError):
                verdict = "unanswered"
            self.counts[verdict] += 1

    async def _call(self, session: aiohttp.ClientSession, number: int) -> str:
        rng, fate = random.Random(f"{self._seed} {number}"), self._plan.fates[number]
        (size,) = rng.choices([1, 3, 20, 200], [900, 90, 9, 1])
        tokens = [f"{number}.{index}" for index in range(size)]
        items = [f"ok:{token}" for token in tokens]
        culprit = rng.randrange(size)
        items[culprit] = f"{fate}:{tokens[culprit]}"
        tensor = {"name": "x", "shape": [size], "datatype": "BYTES", "data": items}
        path, body, answers_in = rng.choice(
            [
                ("/predictions/{}", items, lambda reply: reply),
                ("/v1/models/{}:predict", {"instances": items}, lambda reply: reply["predictions"]),
                ("/v2/models/{}/infer", {"inputs": [tensor]}, lambda r: r["outputs"][0]["data"]),
            ]
        )
        url = self._server.url + path.format(self._server.name)
        async with session.post(url, json=body) as response:
            status, reply = response.status, json.loads(await response.read())
        if status == 200:
            is_own = answers_in(reply) == [token[::-1] for token in tokens]
            return "right answers" if is_own and STATUSES[fate] == 200 else "wrong answers"
        if self._host == "torchserve" and reply.get("message") == "Worker died.":
            # Its front end says this only to the batch that the worker held.
            return "bad requests failed" if fate in DEADLY else "failed in a dead worker's batch"
        if STATUSES[fate] == 200:
            print(f"request {number}: {status} {reply}", file=sys.stderr)
            return "good requests failed"
        is_named = fate not in DEADLY or f"[{culprit}]: " in reply["error"]
        return "bad requests failed" if status == STATUSES[fate] and is_named else "wrong errors"

    def _workers(self) -> list[psutil.Process]:
        started = {int(line.split()[0]) for line in self._pids.read_text().splitlines()}
        return [each for each in self._server.descendants() if each.pid in started]

    def _kill_a_worker(self, rng: random.Random) -> None:
        with suppress(IndexError, psutil.NoSuchProcess):
            rng.choice(self._workers()).send_signal(rng.choice([signal.SIGKILL, signal.SIGTERM]))
            self.counts["workers killed from outside"] += 1

    def _note_memory(self) -> None:
        front = psutil.Process(self._server.process.pid)
        with suppress(psutil.NoSuchProcess):
            java = [each for each in self._server.descendants() if each.name() == "java"]
            workers = [each.memory_info().rss for each in self._workers()]
            self.front_bytes.append((java or [front])[0].memory_info().rss)
            self.worker_bytes.append(max(workers, default=0))


async def _call_from_everywhere(run: Run) -> None:
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=300)) as session:
        await asyncio.gather(*(run.call_until_done(session) for _ in range(CALLERS)))


def chaos(host: str, requests: int, deaths: int, seed: int) -> dict[str, Any]:
    # A fixed heap, so that a leak in Java would end the run rather than hide in lazy collection.
    env = {"JAVA_TOOL_OPTIONS": "-Xms256m -Xmx256m -XX:+AlwaysPreTouch"}
    with tempfile.TemporaryDirectory() as folder:
        pids = Path(folder, "pids")
        flags = ["--workers", "2", "--set", "chunk_timeout=2", "--set", f"handler.pids={pids}"]
        with serve(REPO / "benchmarks/unruly_handler.py", *flags, host=host, env=env) as server:
            run = Run(server, host, make_plan(requests, deaths, seed), pids, seed)
            started = time.monotonic()
            asyncio.run(_call_from_everywhere(run))
            seconds, family = time.monotonic() - started, server.descendants()
            server.process.terminate()
            server.process.wait(60)
            loads = [line.split() for line in pids.read_text().splitlines()]
            left = {each.pid for each in family if is_running(each)}
            left |= {child for _, child in loads if _is_sleeping_child(int(child))}
    front, workers = run.front_bytes, run.worker_bytes
    return {
        "requests": requests,
        "seconds": round(seconds),
        "loads": len(loads),
        **dict.fromkeys(FAULTS, 0),
        **run.counts,
        "processes left": len(left),
        "front's memory, last tenth over second": _growth(front[10:20], front[-10:]),
        "a worker's memory, over the calm end": _growth(workers[-20:-15], workers[-5:]),
    }


def _is_sleeping_child(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return is_running(process) and process.cmdline() == ["sleep", "86400"]
    return False


def _growth(early: list[int], late: list[int]) -> float:
    return round(statistics.median(late) / max(statistics.median(early), 1), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", choices=HOSTS, nargs="+", default=HOSTS)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--deaths", type=int, default=60, help="deadly inputs and outside kills")
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(2), "big"))
    options = parser.parse_args()
    print(f"{cpu_name()}; seed {options.seed}\n", flush=True)
    results = [
        chaos(host, options.requests, options.deaths, options.seed) for host in options.server
    ]
    print(f"| | {' | '.join(options.server)} |\n|---|{'---|' * len(results)}")
    for row in dict.fromkeys(name for result in results for name in result):
        print(f"| {row} | {' | '.join(f'{result.get(row, 0):,}' for result in results)} |")
    failed = [name for result in results for name in FAULTS if result[name]]
    if options.requests >= 100_000:  # A short run is all warming up.
        growths = [(name, each[name]) for each in results for name in each if "memory" in name]
        failed += [name for name, growth in growths if growth > MOST_GROWTH]
    sys.exit(f"\nFailed: {'; '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
