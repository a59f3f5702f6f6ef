"""The GPU suite. `--device cpu` rehearses it on a machine that has no GPU.

Its tests may import only torch, transformers, sentence-transformers, pytest and what those bring,
and may download nothing. Each one takes the `device` fixture and runs the same body on both
devices, with a stand-in on the CPU for the fault alone. A test that breaks CUDA does so in another
process.
"""

import asyncio
import os
from pathlib import Path

import pytest
import torch

from surehand.core.engine.discovery import HandlerFile
from surehand.core.engine.loading import ModelSpec
from surehand.core.model_config import ModelConfig
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool

pytest.register_assert_rewrite("support")

for variable in [name for name in os.environ if name.startswith("SUREHAND_")]:
    del os.environ[variable]
os.environ["HF_HUB_OFFLINE"] = "1"
# surehand is not installed, and the workers must find it too.
_paths = [str(Path(__file__).parents[2] / "src"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))


def pytest_addoption(parser):
    parser.addoption("--device", choices=("cuda", "cpu"), default="cuda")


def pytest_configure(config):
    if config.getoption("--device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"torch {torch.__version__} finds no GPU here, so no test has run. "
            "To run the tests on the CPU, use `make test-gpu-rehearsal`."
        )


@pytest.fixture(scope="session")
def device(request):
    """The last GPU, which shows any code that assumes the first. In a rehearsal it is "cpu"."""
    if request.config.getoption("--device") == "cpu":
        return "cpu"
    return f"cuda:{torch.cuda.device_count() - 1}"


@pytest.fixture
def with_pool(device, tmp_path):
    """Calls an async function with a loaded pool of worker processes, and returns its result."""

    def run(file, class_name, function, metrics=None, **settings):
        config = ModelConfig({"device": device, "workers": 1, **settings}, {})
        launch = in_processes(ModelSpec(HandlerFile(file, class_name), tmp_path, config), tmp_path)

        async def main():
            async with WorkerPool("model", launch, config.settings, metrics) as pool:
                await pool.loaded()
                return await function(pool)

        return asyncio.run(asyncio.wait_for(main(), 240))

    return run
