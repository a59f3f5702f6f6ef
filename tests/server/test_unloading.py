"""Any order of requests, scaling and unloading, on real pools whose workers are threads."""

import asyncio
from pathlib import Path
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from support.pools import outcome
from surehand import Handler
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.errors import NotReady
from surehand.core.model_config import ModelConfig
from surehand.server import unloading
from surehand.workers.launch import on_thread
from surehand.workers.pool import WorkerPool

CONFIG = ModelConfig({"device": "cpu", "timeout": 10, "workers": 1})
POOLS = 3
STEPS = st.tuples(
    st.integers(0, POOLS - 1),
    st.sampled_from(["ask", "ask", "unload", 0, 1, 2]),
    st.sampled_from([0, 0, 0.002]),
)


class Echo(Handler):
    def predict(self, items):
        return items


def launch(connection, slot):
    return on_thread(Loader(ModelSpec(lambda: Echo, Path(), CONFIG)))(connection, slot)


async def run(steps, limit):
    unloader = unloading.Unloader(lambda: pools, limit)
    start = unloader.request_start
    pools = [WorkerPool("m", launch, CONFIG.settings, request_start=start) for _ in range(POOLS)]
    for pool in pools:
        pool.unload()
    requests = []
    try:
        for number, (index, action, pause) in enumerate([(0, "ask", 0), *steps]):
            pool = pools[index]
            if action == "ask":
                requests.append((number, pool.size, asyncio.ensure_future(outcome(pool, [number]))))
            elif action == "unload":
                pool.unload()
            else:
                pool.scale(action)
            await asyncio.sleep(pause)
            assert sum(each.is_loaded for each in pools) <= limit
        for number, size, request in requests:
            answer = await request
            assert answer == [number] if size else isinstance(answer, NotReady)
        for pool in pools:
            await pool.scaled()
            assert len(pool.workers) == pool.size
    finally:
        await asyncio.gather(*(pool.stop() for pool in pools))


@settings(max_examples=60, phases=["generate"])
@given(st.lists(STEPS, max_size=12), st.integers(1, POOLS))
def test_every_accepted_request_is_answered_within_the_limit_on_loaded_models(steps, limit):
    with patch.multiple(unloading, _PATIENCE_SECONDS=0.005, _POLL_SECONDS=0.001):
        asyncio.run(asyncio.wait_for(run(steps, limit), 30))
