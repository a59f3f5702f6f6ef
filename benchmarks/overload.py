"""Ten times the load that the model can serve, against each of the built-in server's limits."""

from __future__ import annotations

import argparse
import asyncio
import json
import math
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any, NamedTuple

import aiohttp
import psutil
from measuring import REPO, cpu_name

sys.path.append(str(REPO / "tests"))
from support.servers import serve

OVERLOAD = 10
MEMORY_CAP = 1_000_000_000  # If the front end's heap passes this, requests fail and are counted.


class Case(NamedTuple):
    settings: dict[str, Any]
    items_per_second: int
    items: int = 1
    padding: int = 0


CASES = {
    "The deadline (`timeout=5`)": Case({"timeout": 5}, 50),
    "The same, 100 items a request": Case({"timeout": 5}, 200, items=100),
    "Items (`max_queue=100`)": Case({"max_queue": 100}, 50),
    "Bytes (`max_queue_bytes=50MB`), 1 MB a request": Case(
        {"max_queue_bytes": "50MB"}, 10, 1, 10**6
    ),
}


async def flood(server: Any, case: Case, seconds: float) -> tuple[dict[int, list[float]], int]:
    """Requests come on a schedule, whatever becomes of the earlier ones."""
    times: dict[int, list[float]] = defaultdict(list)
    front, peak = psutil.Process(server.process.pid), 0
    body = json.dumps(["ok:abc" + "." * case.padding] * case.items).encode()
    rate = OVERLOAD * case.items_per_second / case.items

    async def call() -> None:
        started = time.monotonic()
        url, headers = (
            f"{server.url}/predictions/{server.name}",
            {"content-type": "application/json"},
        )
        async with session.post(url, data=body, headers=headers) as response:
            answers = await response.json()
        assert response.status != 200 or [each[-3:] for each in answers] == ["cba"] * case.items
        times[response.status].append(time.monotonic() - started)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        calls, started = [], time.monotonic()
        for number in range(int(rate * seconds)):
            await asyncio.sleep(started + number / rate - time.monotonic())
            calls.append(asyncio.ensure_future(call()))
            peak = max(peak, front.memory_info().rss)
        await asyncio.gather(*calls)
    return times, peak


def try_case(case: Case, seconds: float) -> tuple[list[str], bool]:
    with tempfile.TemporaryDirectory() as folder:
        options = {"folder": folder, "seconds_per_item": 1 / case.items_per_second}
        chosen = {**case.settings, **{f"handler.{key}": each for key, each in options.items()}}
        flags = [f"--set={key}={value}" for key, value in chosen.items()]
        with serve(REPO / "benchmarks/unruly_handler.py", *flags) as server:
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
            idle = psutil.Process(server.process.pid).memory_info().rss
            times, peak = asyncio.run(asyncio.wait_for(flood(server, case, seconds), seconds + 60))
    answered, refused = times.pop(200), times.pop(429, [math.inf] * 2)
    row = [
        f"{len(answered):,}",
        f"{max(answered):.1f} s",
        f"{len(refused):,}",
        f"{statistics.quantiles(refused, n=100)[98] * 1000:.0f} ms",
        f"{sum(map(len, times.values())):,}",
        f"{(peak - idle) / 1e6:.0f} MB",
    ]
    # Beside the queue's own wait, so that the verdict holds on a machine of any speed.
    is_prompt = statistics.median(refused) < max(answered) / 10
    return row, is_prompt and not times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each case")
    seconds = parser.parse_args().seconds
    print(f"{cpu_name()}; {seconds:g} s each\n")
    print("| Limit | Answered | Slowest | Refused | p99 | Other | Front's growth |")
    print("|---" * 7 + "|")
    verdicts = []
    for name, case in CASES.items():
        row, passed = try_case(case, seconds)
        print(f"| {name} | {' | '.join(row)} |", flush=True)
        verdicts.append(passed)
    sys.exit(
        0 if all(verdicts) else "\nFailed: a request was neither answered nor promptly refused."
    )


if __name__ == "__main__":
    main()
