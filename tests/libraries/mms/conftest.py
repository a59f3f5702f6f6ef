"""A stand-in for torch on a machine with two GPUs."""

import pytest

from support.projects import write_tree

TWO_GPUS = """
import sys
from contextlib import nullcontext
from types import SimpleNamespace as Stub

cuda = Stub(
    is_available=lambda: True,
    is_initialized=lambda: False,
    device_count=lambda: 2,
    set_device=lambda index: None,
)
sys.modules["torch"] = Stub(cuda=cuda, set_num_threads=lambda n: None, inference_mode=nullcontext)
"""


@pytest.fixture(scope="session")
def two_gpus(tmp_path_factory):
    """Variables under which every Python has a stand-in for torch, which sees two GPUs."""
    folder = write_tree(tmp_path_factory.mktemp("gpus"), {"sitecustomize.py": TWO_GPUS})
    return {"PYTHONPATH": str(folder)}
