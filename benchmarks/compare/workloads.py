"""The workloads. Each sends texts through the function `ask`, and returns its measurements."""

from __future__ import annotations

import asyncio
import itertools
import math
import statistics
import time
from collections.abc import Awaitable
from functools import partial
from typing import Callable, NamedTuple

Ask = Callable[[list[str]], Awaitable[None]]
Figures = dict[str, float]

CALLERS = 64
BULK = 512
SCALES = (1_000, 10_000)
_PAUSE_S = 0.1  # In `mixed`, the small caller waits this long before each request.


class Load(NamedTuple):
    """How much work the workloads send."""

    calls: int = 40
    callers: int = CALLERS
    bulk: int = BULK
    seconds: float = 2.5
    """The length of `crowd`. With 0, each caller sends one item."""


def planned(name: str, texts: list[str], load: Load) -> Callable[[Ask], Awaitable[Figures]]:
    return {
        "lone": partial(lone, texts=texts, count=load.calls),
        "crowd": partial(crowd, texts=texts, seconds=load.seconds, callers=load.callers),
        "bulk": partial(bulk, texts=texts, count=load.bulk),
        "mixed": partial(mixed, texts=texts, count=load.bulk),
    }[name]


def repeated(texts: list[str], count: int) -> list[str]:
    return list(itertools.islice(itertools.cycle(texts), count))


async def _timed(ask: Ask, texts: list[str]) -> float:
    started = time.perf_counter()
    await ask(texts)
    return time.perf_counter() - started


async def warm_up(ask: Ask, texts: list[str]) -> Figures:
    await asyncio.gather(*(ask([text]) for text in texts[-4:]))
    await ask(texts[-16:])
    return {}


async def lone(ask: Ask, texts: list[str], count: int) -> Figures:
    """Send a fixed number of texts one at a time, so that every server gets the same ones."""
    waits = [await _timed(ask, [text]) for text in repeated(texts, count)]
    return {"lone": 1000 * statistics.median(waits)}


async def crowd(ask: Ask, texts: list[str], seconds: float, callers: int = CALLERS) -> Figures:
    """No request starts after `seconds`, and the clock runs until the last is answered."""
    supply = itertools.cycle(texts)

    async def caller() -> int:
        count = 0
        while not count or time.perf_counter() - started < seconds:
            await ask([next(supply)])
            count += 1
        return count

    started, cpu = time.perf_counter(), time.process_time()
    count = sum(await asyncio.gather(*(caller() for _ in range(callers))))
    return {
        "crowd": count / (time.perf_counter() - started),
        "client_us": 1e6 * (time.process_time() - cpu) / count,
    }


async def bulk(ask: Ask, texts: list[str], count: int) -> Figures:
    return {"bulk": count / await _timed(ask, repeated(texts, count))}


async def mixed(ask: Ask, texts: list[str], count: int) -> Figures:
    large = asyncio.ensure_future(ask(repeated(texts, count)))
    waits: list[float] = []
    for text in itertools.cycle(texts):
        await asyncio.sleep(_PAUSE_S)
        if waits and large.done():
            break
        waits.append(await _timed(ask, [text]))
    await large
    p99 = sorted(waits)[math.ceil(0.99 * len(waits)) - 1]
    return {"mixed": 1000 * p99, "mixed_calls": len(waits)}


async def scale(ask: Ask, texts: list[str], memory: Callable[[], float]) -> Figures:
    figures = {}
    smaller = repeated(texts, SCALES[0])
    for count in SCALES:
        request = asyncio.ensure_future(_timed(ask, repeated(smaller, count)))
        peak = memory()
        while not (await asyncio.wait([request], timeout=0.05))[0]:
            peak = max(peak, memory())
        figures[f"ms_a_text_{count}"] = 1000 * request.result() / count
        figures[f"peak_mb_{count}"] = peak
    return figures
