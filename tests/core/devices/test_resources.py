import os
import sys

import psutil
import pytest

from support.servers import surehand
from surehand.core.devices.resources import usable_cores, usable_memory

V1 = "4:cpu,cpuacct:/pod\n3:cpuset:/pod"


def with_cgroups(root, membership, files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**tree, "proc/self/cgroup": membership}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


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
    assert usable_cores(with_cgroups(tmp_path, membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("", {}, None),
        ("0::/", {"memory.max": "max\n"}, None),
        ("0::/", {"memory.max": ""}, None),
        ("0::/pod/box", {"pod/memory.max": "5000000\n", "pod/box/memory.max": "9000000"}, 5000000),
        ("5:memory:/pod", {"memory/pod/memory.limit_in_bytes": "7000000"}, 7000000),
        ("5:memory:/pod", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
    ],
)
def test_memory_follows_the_limit(tmp_path, membership, files, limit):
    expected = limit or psutil.virtual_memory().total
    assert usable_memory(with_cgroups(tmp_path, membership, files)) == expected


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
