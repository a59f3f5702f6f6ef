"""Which GPU each worker of a store takes, on a real server with four stand-in GPUs."""

import os
import signal

import pytest
from check.samples import archive

from support.projects import write_tree
from support.servers import serve

pytestmark = pytest.mark.slow

# Python imports this at its start. It gives only workers a torch, so the front end cannot use one.
FOUR_GPUS = """
import sys
from unittest.mock import MagicMock

if any(word.endswith("workers/main.py") for word in sys.orig_argv):
    torch = sys.modules["torch"] = MagicMock(Tensor=type("Tensor", (), {}))
    torch.cuda.device_count.return_value = 4
"""
NOTE = """
import os
from pathlib import Path

def note(device):
    Path(os.environ["NOTES"], f"{NAME} {device} {os.getpid()}").touch()
"""
NATIVE = """
from surehand import Handler

class Native(Handler):
    def load(self, model_dir, device):
        note(device)

    def predict(self, items):
        return items
"""
CLASSIC = """
def handle(data, context):
    return data or note(f"cuda:{context.system_properties['gpu_id']}")
"""
MODELS = {
    "a": (NATIVE, "minWorkers: 1", ["cuda:0"]),
    "b": (CLASSIC, "minWorkers: 1\nmaxWorkers: 1", ["cuda:1"]),
    "c-cpu": (NATIVE, "surehand: {workers: 1, device: cpu}", ["cpu"]),
    "d-every": (NATIVE, "", ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]),
    "e-listed": (NATIVE, "deviceIds: [3, 1]", ["cuda:1", "cuda:3"]),
    "f-listed": (CLASSIC, "deviceIds: [3, 2]\nminWorkers: 1\nmaxWorkers: 1", ["cuda:3"]),
    "g": (NATIVE, "minWorkers: 1", ["cuda:2"]),
    "h": (NATIVE, "minWorkers: 2", ["cuda:0", "cuda:3"]),
}


def write(store, name):
    handler, yaml, _ = MODELS[name]
    archive(store / f"{name}.mar", handler=f"NAME = {name!r}{NOTE}{handler}", yaml=yaml)


def test_a_stores_workers_spread_over_the_gpus_and_stay_there(tmp_path):
    store, notes = tmp_path / "store", tmp_path / "notes"
    notes.mkdir()
    for name in MODELS:
        write(store, name)
    site = write_tree(tmp_path / "site", {"sitecustomize.py": FOUR_GPUS})
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])

    def devices(name):
        return sorted(note.name.split()[1] for note in notes.glob(f"{name} *"))

    with serve(
        store, "--watch", env={"PYTHONPATH": ":".join(paths), "NOTES": str(notes)}
    ) as server:
        assert {name: devices(name) for name in MODELS} == {n: m[2] for n, m in MODELS.items()}
        os.kill(int(next(notes.glob("g *")).name.split()[2]), signal.SIGKILL)
        write(store, "g")
        server.wait_for(lambda: len(devices("g")) == 3, "a restart and a reload")
        assert devices("g") == ["cuda:2"] * 3
