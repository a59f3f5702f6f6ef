"""Random management calls under steady traffic, and a store that is larger than memory.

It exits with an error if a request fails, or if anything is left behind.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from measuring import REPO, cpu_name

sys.path.append(str(REPO / "tests"))
from check.samples import archive

from support.servers import serve, wait_for

CALLERS = 64
MANAGERS = 4
NATIVE = """
from surehand import Handler, metrics

CALLS = metrics.Counter("calls", "Calls of predict.")

class Teller(Handler):
    def load(self, model_dir, device):
        return b"w" * WEIGHTS

    def predict(self, items):
        CALLS.inc()
        return [f"{item} NAME VERSION" for item in items]
"""
CLASSIC = """
def handle(data, context):
    context.metrics.add_counter("Calls", 1)
    return data and [f"{row['body']} NAME VERSION" for row in data]
"""
HANDLERS = {"native": NATIVE, "classic": CLASSIC, "passing": NATIVE, "visiting": CLASSIC}
STAYING = ("native", "classic")
VERSIONS = ("1.0", "2.0", "3.0")


def write(store: Path, name: str, code: str, version: str = "1.0", weights: int = 0) -> None:
    code = code.replace("NAME", name).replace("VERSION", version).replace("WEIGHTS", str(weights))
    archive(store / f"{name}-{version}.mar", name, version, handler=code)


async def ask(session: aiohttp.ClientSession, reference: str, text: str) -> tuple[int, str]:
    async with session.post(f"/predictions/{reference}", data=text) as response:
        return response.status, await response.text()


def random_call(dice: random.Random) -> tuple[str, str]:
    """Version 1.0 of the models that stay is never unregistered, and none of theirs goes to 0."""
    name, version = dice.choice(list(HANDLERS)), dice.choice(VERSIONS)
    stays, wait = name in STAYING, dice.choice(["true", "false"])
    workers = dice.randint(int(stays), 2)
    removed = dice.choice(VERSIONS[1:]) if stays else version
    return dice.choice(
        [
            (
                "POST",
                f"/models?url={name}-{version}.mar&initial_workers={workers}&synchronous={wait}",
            ),
            ("PUT", f"/models/{name}/{version}?min_worker={workers}&synchronous={wait}"),
            ("PUT", f"/models/{name}/{version}/set-default"),
            ("DELETE", f"/models/{name}/{removed}"),
        ]
    )


async def churn(url: str, calls: int, seed: int) -> tuple[Counter[int], int, list[str]]:
    """Return the management calls' statuses, the number of answers, and each wrong one."""
    dice, statuses, faults, answered = random.Random(seed), Counter[int](), [], 0
    plan = [random_call(dice) for _ in range(calls)]

    async def manage() -> None:
        while plan:
            async with session.request(*plan.pop()) as response:
                statuses[response.status] += 1

    async def call(caller: int) -> None:
        nonlocal answered
        while not managing.done():
            name, version = dice.choice(list(HANDLERS)), dice.choice(["", *VERSIONS])
            text = f"{caller}-{answered}"
            status, answer = await ask(session, f"{name}/{version}", text)
            must_answer = name in STAYING and version in ("", "1.0")
            is_right = status == 200 and f"{text} {name} {version}" in answer
            is_absent = status == 404 or (status == 503 and name not in STAYING)
            answered += is_right
            if not is_right and (must_answer or not is_absent):
                faults.append(f"{name}/{version}: {status} {answer}")

    async with aiohttp.ClientSession(url) as session:
        managing = asyncio.gather(*(manage() for _ in range(MANAGERS)))
        await asyncio.gather(managing, *map(call, range(CALLERS)))
    return statuses, answered, faults


def leftovers(server: Any, scratch: Path) -> dict[str, int]:
    series = r'(?m)^\w+\{.*\b(?:model|ModelName|model_name)="(?:%s)' % "|".join(HANDLERS)  # noqa: UP031
    return {
        "processes": len(server.descendants()),
        "files": len(list(scratch.glob("surehand*/*/*"))),
        "metric series": len(re.findall(series, server.get("/metrics").text)),
    }


def run_churn(folder: Path, calls: int, seed: int) -> None:
    store, scratch = folder / "store", folder / "scratch"
    scratch.mkdir()
    for name, code in HANDLERS.items():
        for version in VERSIONS:
            write(store, name, code, version)
    with serve(store, "--enable-model-api", env={"TMPDIR": str(scratch)}) as server:
        assert all(leftovers(server, scratch).values()), "the counts do not see the running models"
        statuses, answered, faults = asyncio.run(churn(server.url, calls, seed))
        for name in HANDLERS:
            server.post(f"/v2/repository/models/{name}/unload")
        left = leftovers(server, scratch)
        has_traceback = "Traceback" in server.log
        print(f"Management calls by status: {dict(sorted(statuses.items()))}")
        print(f"{answered:,} right answers to {CALLERS} callers, and {len(faults)} failed or wrong")
        print(f"Left after unregistering every model: {left}")
        if faults or any(left.values()) or has_traceback:
            sys.exit("\n".join([*faults[:10], server.log[-6000:]]))


def memory(server: Any) -> int:
    total = 0
    for process in [psutil.Process(server.process.pid), *server.descendants()]:
        try:
            total += process.memory_full_info().pss
        except psutil.Error:
            continue
    return total


async def sweep(server: Any, count: int) -> tuple[int, float]:
    """Ask every model in turn, four at a time. Return the peak memory and the median wait."""
    names, waits, peak = [f"m{number}" for number in range(count)], [], 0

    async def call() -> None:
        while names:
            name, sent = names.pop(), time.monotonic()
            assert await ask(session, name, "a") == (200, f'"a {name} 1.0"')
            waits.append(time.monotonic() - sent)

    async with aiohttp.ClientSession(server.url) as session:
        calling = asyncio.gather(*(call() for _ in range(4)))
        while not calling.done():
            peak = max(peak, await asyncio.to_thread(memory, server))
            await asyncio.wait([calling], timeout=0.05)
        await calling
    return peak, statistics.median(waits)


def run_large_store(folder: Path, archives: int, loaded: int) -> None:
    print("\n| Archives | Loaded at most | Peak memory | Median wait |\n|---|---|---|---|")
    for count in (loaded, archives):
        for number in range(count):
            write(folder / str(count), f"m{number}", NATIVE, weights=100_000_000)
        with serve(folder / str(count), "--max-loaded-models", loaded) as server:
            peak, wait = asyncio.run(sweep(server, count))
            wait_for(lambda: server.metric("workers_ready") == loaded, "the limit to be filled")
        print(f"| {count} | {loaded} | {peak / 1e6:,.0f} MB | {wait:.2f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=200)
    parser.add_argument("--archives", type=int, default=100)
    parser.add_argument("--loaded", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print(cpu_name())
    with tempfile.TemporaryDirectory() as folder:
        run_churn(Path(folder), options.calls, options.seed)
        run_large_store(Path(folder), options.archives, options.loaded)


if __name__ == "__main__":
    main()
