"""What a steady trickle of crashing inputs costs the other callers of the built-in server."""

from __future__ import annotations

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import aiohttp
from measuring import REPO, cpu_name

sys.path.append(str(REPO / "tests"))
from support.servers import serve

REQUESTS_PER_SECOND = 10
CRASH_EVERY = 100
SECONDS_PER_ITEM = 0.01


class Case(NamedTuple):
    workers: int
    is_repeated: bool


class Outcome(NamedTuple):
    was_ready: bool
    is_good: bool
    is_answered: bool
    seconds: float


CASES = [Case(workers, is_repeated) for is_repeated in (True, False) for workers in (1, 2)]


async def trickle(server: Any, case: Case, seconds: float) -> list[Outcome]:
    """Requests come on a schedule, ready or not. A readiness probe goes with each."""

    async def call(number: int) -> Outcome:
        await asyncio.sleep(start + number / REQUESTS_PER_SECOND - time.monotonic())
        is_good = number % CRASH_EVERY != REQUESTS_PER_SECOND
        item = f"ok:{number}" if is_good else f"segfault:{0 if case.is_repeated else number}"
        async with session.get("/v2/health/ready") as probe:
            was_ready = probe.status == 200
        sent = time.monotonic()
        async with session.post(f"/predictions/{server.name}", json=[item]) as response:
            answers = await response.json()
        assert not response.ok or (is_good and answers == [str(number)[::-1]]), (item, answers)
        return Outcome(was_ready, is_good, response.ok, time.monotonic() - sent)

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        start = time.monotonic()
        return await asyncio.gather(*map(call, range(int(seconds * REQUESTS_PER_SECOND))))


def try_case(case: Case, seconds: float, load_seconds: float) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "folder": folder,
            "seconds_to_load": load_seconds,
            "seconds_per_item": SECONDS_PER_ITEM,
        }
        flags = [f"--set=handler.{key}={value}" for key, value in options.items()]
        handler = REPO / "benchmarks/unruly_handler.py"
        with serve(handler, "--workers", case.workers, *flags) as server:
            outcomes = asyncio.run(trickle(server, case, seconds))
            restarts = server.metric("restarts_total")
    good = [each for each in outcomes if each.is_good]
    waits = statistics.quantiles([each.seconds for each in good], n=100, method="inclusive")
    return [
        "The same one" if case.is_repeated else "Always new",
        str(case.workers),
        f"{statistics.mean(not each.was_ready for each in outcomes):.0%}",
        f"{sum(not each.is_answered for each in good):,} of {len(good):,}",
        f"{waits[49]:.2f} s",
        f"{waits[98]:.2f} s",
        f"{restarts:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="the cases run side by side")
    parser.add_argument("--load-seconds", type=float, default=5, help="for a worker to load")
    options = parser.parse_args()
    print(f"{cpu_name()}; {options.seconds:g} s\n")
    print(
        "| Crashing input | Workers | Time unready | Good requests failed | Their median wait "
        "| p99 | Restarts |"
    )
    print("|---" * 7 + "|")
    with ThreadPoolExecutor(len(CASES)) as pool:
        for row in pool.map(lambda c: try_case(c, options.seconds, options.load_seconds), CASES):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
