import json
import zipfile

import pytest
from repository.conftest import opened  # noqa: F401
from typer.testing import CliRunner

from support.projects import write_tree
from support.servers import pack
from support.stub_torch import without_torch  # noqa: F401
from surehand.cli.main import app

THREADS = """
import os
from surehand import Handler

class Threads(Handler):
    def predict(self, items):
        import torch
        return [{"pid": os.getpid(), "threads": torch.get_num_threads()} for _ in items]
"""


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """model.mar, from `pack` with no settings."""
    folder = write_tree(tmp_path_factory.mktemp("config"), {"code/threads.py": THREADS})
    return pack(folder / "code/threads.py", folder / "out", "--no-trial")


@pytest.fixture(scope="session")
def config():
    """What `surehand config` prints. A later flag overrides the machine that is given here."""

    def run(*flags):
        machine = ["--cores", "4", "--gpus", "0", "--memory", "16GB"]
        arguments = ["config", *machine, *map(str, flags)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


@pytest.fixture
def stock(tmp_path):
    """Adds a classic archive to a store, and returns the store."""

    def add(name="classic", yaml=None, file=None, version="1.0", **more):
        model = {"modelName": name, "modelVersion": version, "handler": "h.py"}
        model |= {} if yaml is None else {"configFile": "c.yaml"}
        (tmp_path / "store").mkdir(exist_ok=True)
        with zipfile.ZipFile(tmp_path / "store" / (file or f"{name}.mar"), "w") as archive:
            archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"model": model, **more}))
            archive.writestr("c.yaml", yaml or "")
        return tmp_path / "store"

    return add
