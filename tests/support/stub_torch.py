"""A stand-in for torch, for a TorchServe whose handlers do not use it."""

import pytest

from support.projects import write_tree


@pytest.fixture
def without_torch(tmp_path):
    """TorchServe's worker imports torch for one class, which takes most of its start."""
    return {"PYTHONPATH": str(write_tree(tmp_path / "lib", {"torch.py": "class Tensor: ..."}))}
