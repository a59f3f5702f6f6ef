import os
import sys

import pytest

from support.servers import surehand
from surehand.devices.threads import usable_cores

V1 = "4:cpu,cpuacct:/pod\n3:cpuset:/pod"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        (
            V1,
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 64),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
    ],
)
def test_cores_follow_the_quota_and_the_affinity(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**tree, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


SCRIPT = """
import os
os.environ.pop("OMP_NUM_THREADS", None)
{before}
from surehand import Handler
from surehand.testing import Client

class Threads(Handler):
    def predict(self, items):
        import torch
        return [torch.get_num_threads()]

print(Client(Threads, device="cpu", {settings}).predict([0])[0])
"""


@pytest.mark.parametrize(
    ("before", "settings", "threads"),
    [
        ("", f"workers={usable_cores()}", 1),
        ("import torch", "threads=3", 3),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "", 1),
    ],
)
def test_torch_gets_its_share_whenever_it_is_imported(before, settings, threads):
    script = SCRIPT.format(before=before, settings=settings)
    assert surehand("-c", script, command=[sys.executable]).stdout.split() == [str(threads)]
