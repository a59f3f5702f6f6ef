"""Which GPU each worker of a pool takes. A rehearsal's workers all take the CPU."""

import asyncio

import pytest
import torch

from surehand.core.engine.discovery import HandlerFile
from surehand.core.engine.loading import ModelSpec
from surehand.core.model_config import ModelConfig
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool

pytestmark = pytest.mark.gpu

HANDLER = """
import os
import torch
from surehand import Handler

class Noting(Handler):
    def load(self, model_dir, device):
        # "cuda" with no number is the current GPU.
        where = torch.ones(1, device=torch.device(device).type).device
        (model_dir / f"{os.getpid()}.device").write_text(str(where))

    def predict(self, items):
        return items
"""


@pytest.fixture
def devices_of(device, tmp_path):
    """Loads a pool, and returns the device on which each of its workers made a tensor."""
    (tmp_path / "noting.py").write_text(HANDLER)

    def load(workers, **placement):
        config = ModelConfig({"device": torch.device(device).type, "workers": workers})
        spec = ModelSpec(HandlerFile(tmp_path / "noting.py"), tmp_path, config, **placement)

        async def main():
            async with WorkerPool("model", in_processes(spec, tmp_path), config.settings) as pool:
                await pool.loaded()
                ordered = sorted(pool.workers, key=lambda worker: worker.slot)
                return [(tmp_path / f"{worker.pid}.device").read_text() for worker in ordered]

        return asyncio.run(asyncio.wait_for(main(), 240))

    return load


def test_workers_start_at_the_models_first_gpu_and_wrap_around(device, devices_of):
    first = torch.device(device).index or 0
    assert devices_of(2, first_gpu=first) == [device, "cpu" if device == "cpu" else "cuda:0"]


def test_device_ids_choose_the_gpus_and_the_number_of_workers(device, devices_of):
    ids = (torch.device(device).index or 0, 0)
    assert devices_of(None, device_ids=ids) == (["cpu"] if device == "cpu" else [device, "cuda:0"])
