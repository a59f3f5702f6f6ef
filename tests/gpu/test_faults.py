"""Running out of memory, and device-side asserts, after which CUDA fails in the whole process."""

import asyncio
from pathlib import Path

import pytest

import faulty_handlers
from faulty_handlers import BLOCKS_THAT_FIT, ROWS, Lookup
from support.forks import in_new_process
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.errors import RequestError
from surehand.core.model_config import ModelConfig
from surehand.core.telemetry import Metric
from surehand.workers.launch import on_thread
from surehand.workers.pool import PoolMetrics, WorkerPool

pytestmark = pytest.mark.gpu

HANDLERS = Path(faulty_handlers.__file__)


class Restarts(PoolMetrics):
    def __init__(self):
        self.causes = []

    def measure(self, metric, value=1, label="", /):
        if metric is Metric.RESTARTS_TOTAL:
            self.causes.append(label)


async def outcome(pool, items):
    """The answers, or the error's code."""
    try:
        return await pool.submit(items)
    except RequestError as error:
        return error.code


def test_out_of_memory_shrinks_the_chunk_and_fails_only_an_item_that_cannot_fit(with_pool):
    async def submit(pool):
        many = await pool.submit([[number, 1] for number in range(64)])
        return many, await outcome(pool, [[1, BLOCKS_THAT_FIT + 6]]), await pool.submit([[7, 8]])

    many, too_large, after = with_pool(HANDLERS, "Greedy", submit, threads=1)
    assert [each["twice"] for each in many] == list(range(0, 128, 2))
    assert 8 <= max(each["chunk"] for each in many) <= BLOCKS_THAT_FIT
    assert too_large == "out_of_memory"
    assert after == [{"twice": 14, "chunk": 1, "pid": many[0]["pid"]}]


def test_a_good_request_is_answered_after_a_device_side_assert(with_pool):
    async def bad_then_good(pool):
        return await outcome(pool, [ROWS]), await outcome(pool, [3])

    restarts = Restarts()
    assert with_pool(HANDLERS, "LookupThatWaits", bad_then_good, restarts) == ("worker_died", [[3]])
    assert set(restarts.causes) == {"cuda"}


def test_an_assert_that_surfaces_after_predict_is_blamed_on_its_own_item(with_pool):
    rows = [*range(7), ROWS, *range(8, 11)]

    async def at_once(pool):
        return await asyncio.gather(*(outcome(pool, [row]) for row in rows))

    restarts = Restarts()
    outcomes = with_pool(HANDLERS, "Lookup", at_once, restarts)
    assert outcomes == ["worker_died" if row == ROWS else [[row]] for row in rows]
    assert set(restarts.causes) == {"cuda"}
    assert len(restarts.causes) <= 3


def break_a_worker_on_a_thread(device):
    config = ModelConfig({"device": device, "workers": 1}, {})
    loader = Loader(ModelSpec(lambda: Lookup, Path(), config))

    async def main():
        async with WorkerPool("model", on_thread(loader), config.settings) as pool:
            await pool.loaded()
            return [
                (await outcome(pool, [row]) == [[row]], loader.engine().watchdog.is_cuda_broken)
                for row in (3, ROWS, 3)
            ]

    return asyncio.run(main())


def test_a_worker_on_a_thread_reports_its_dead_context(device):
    """`KServeModel` runs its worker so, and must fail its liveness probe to be restarted."""
    is_answered, is_broken = zip(*in_new_process(break_a_worker_on_a_thread, device))
    assert (is_answered, is_broken) == ((True, False, False), (False, True, True))
