"""This needs Java as well as a GPU, so it is not in the GPU suite."""

import pytest
import torch

from support.projects import write_tree
from support.servers import serve

HANDLER = """
import torch
from surehand import Handler

class Where(Handler):
    def predict(self, items):
        return [f"GPU-{torch.cuda.get_device_properties(self.device).uuid}" for _ in items]
"""


@pytest.mark.gpu
@pytest.mark.slow
def test_cuda_visible_devices_may_name_a_gpu_by_its_uuid(tmp_path):
    uuid = f"GPU-{torch.cuda.get_device_properties(torch.cuda.device_count() - 1).uuid}"
    handler = write_tree(tmp_path, {"where.py": HANDLER}) / "where.py"
    with serve(handler, host="torchserve", env={"CUDA_VISIBLE_DEVICES": uuid}) as server:
        assert server.predict([0]) == [uuid]
