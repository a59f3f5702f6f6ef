"""Helpers for tests that run a worker pool with no server."""

import asyncio
from collections import Counter

from surehand.core.engine.discovery import HandlerFile
from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import RequestError
from surehand.core.model_config import ModelConfig
from surehand.core.telemetry import Metric
from surehand.workers.launch import in_processes
from surehand.workers.pool import PoolMetrics, WorkerPool


class Restarts(PoolMetrics):
    def __init__(self):
        self.causes = Counter()

    def measure(self, metric, value=1, label="", /):
        if metric is Metric.RESTARTS_TOTAL:
            self.causes[label] += 1


def run_pool(handler_file, function, options=None, **settings):
    """Call an async function with a pool. Return its result, and the restarts by cause."""
    config = ModelConfig({"device": "cpu", "timeout": 60, **settings}, options or {})
    folder, restarts = handler_file.parent, Restarts()
    launch = in_processes(ModelSpec(HandlerFile(handler_file), folder, config), folder)

    async def main():
        async with WorkerPool("m", launch, config.settings, restarts) as pool:
            await pool.loaded()
            return await function(pool)

    return asyncio.run(main()), restarts.causes


async def outcome(pool, items, **parameters):
    try:
        return await pool.submit(items, parameters)
    except RequestError as error:
        return error
