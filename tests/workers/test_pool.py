"""`WorkerPool.submit` on real worker processes, with no server in front of it."""

import asyncio
import sys
import time

import psutil
import pytest

from support.projects import write_tree
from support.servers import surehand
from surehand.core.engine.discovery import HandlerFile
from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import RequestError, SetupError
from surehand.core.model_config import ModelConfig
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool

HANDLER = """
import os, time
import request  # The workers' own package has a module of this name.
from surehand import Handler

class Echo(Handler):
    max_batch_size = 4

    def load(self, model_dir, device):
        assert request.OURS and not self.options.get("broken"), "it is broken"

    def predict(self, texts: list[str], ending: str = ""):
        if "crash" in texts:
            os._exit(9)
        if "slow" in texts:
            time.sleep(1)
        return [[text + ending, len(texts), os.getpid()] for text in texts]
"""


@pytest.fixture
def run(tmp_path):
    """Call an async function with a pool that has loaded, and return its result."""
    write_tree(tmp_path, {"echo.py": HANDLER, "request.py": "OURS = True"})

    def run(function, options=None, **settings):
        config = ModelConfig({"device": "cpu", **settings}, options or {})
        spec = ModelSpec(HandlerFile(tmp_path / "echo.py"), tmp_path, config)

        async def main():
            async with WorkerPool("echo", in_processes(spec, tmp_path), config.settings) as pool:
                await pool.loaded()
                result = await function(pool)
                assert pool.admission.items == 0
                return result

        return asyncio.run(main())

    return run


def test_a_large_request_is_shared_among_the_workers_and_answered_in_order(run):
    texts = [str(number) for number in range(40)]
    answers = run(lambda pool: pool.submit(texts, {"ending": "!"}), workers=2)
    assert [text for text, _, _ in answers] == [f"{text}!" for text in texts]
    assert {size for _, size, _ in answers} == {4}
    assert len({pid for _, _, pid in answers}) == 2


def test_each_kind_of_failure_ends_only_its_own_request(run):
    async def submit_all(pool):
        results = await asyncio.gather(
            pool.submit(["slow"], deadline=time.monotonic() + 0.1),
            pool.submit(["a", "crash"], {"ending": "?"}),
            pool.submit([None]),
            pool.submit(["a"] * 6),
            pool.submit(["good"]),
            return_exceptions=True,
        )
        return [each.code if isinstance(each, RequestError) else each[0][0] for each in results]

    assert run(submit_all, max_items=5) == [
        "deadline_exceeded",
        "worker_died",
        "invalid_input",
        "too_large",
        "good",
    ]


def test_chunk_limits_change_without_a_new_worker(run):
    async def before_and_after(pool):
        before = await pool.submit(["a"] * 8)
        pool.change_chunk_settings({"max_batch_size": 8})
        return before[0], (await pool.submit(["a"] * 8))[0]

    before, after = run(before_and_after)
    assert (before[1], after[1], before[2]) == (4, 8, after[2])


def test_a_failed_load_raises_its_cause(run):
    with pytest.raises(SetupError, match="it is broken"):
        run(None, {"broken": True})


def test_the_pool_imports_no_transport_and_no_torch():
    listing = "import sys, surehand.workers.pool; print(*sys.modules)"
    imported = set(surehand("-c", listing, command=[sys.executable]).stdout.split())
    assert "surehand.workers.launch" in imported
    assert not imported & {"grpc", "kserve", "prometheus_client", "starlette", "torch", "uvicorn"}


def test_a_stopped_pool_refuses_at_once(run):
    async def after_stop(pool):
        await pool.stop()
        with pytest.raises(RequestError) as caught:
            await pool.submit(["a"], deadline=time.monotonic() + 2)
        return caught.value.code

    assert run(after_stop) == "not_ready"


def test_a_dead_workers_descriptors_are_closed_while_its_handle_is_still_referred_to(run):
    """A reference cycle can hold a handle until the next garbage collection."""

    async def replace_the_worker(pool):
        (old,), before = pool.workers, psutil.Process().num_fds()
        with pytest.raises(RequestError):
            await pool.submit(["crash"])
        await pool.submit(["a"])
        assert pool.workers != [old]
        return psutil.Process().num_fds() - before

    assert run(replace_the_worker) <= 0
