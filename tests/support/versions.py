"""Archives whose answers tell their version, and traffic to send while versions change."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from support.projects import write_tree
from surehand.adapters.record import ArchiveMetadata
from surehand.core.model_config import ModelConfig
from surehand.packaging.archiver import build_archive

HANDLER = """
import os, time
from surehand import Handler

class Versioned(Handler):
    examples = [0]

    def predict(self, items, gate: str = "/"):
        from helper import VERSION
        time.sleep(0.005 if os.path.exists(gate) else 0.5)
        return [[item, VERSION, os.getpid()] for item in items]
"""


def build(target, name, helper, version="1.0"):
    """Write an archive over its target, as `cp` would."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_tree(Path(scratch), {"code/h.py": HANDLER, "code/helper.py": helper})
        files = {"model" / each.relative_to(each.parent): each for each in folder.glob("code/*")}
        record = ArchiveMetadata("model/h.py", None, "model")
        build_archive(folder / f"{name}.mar", version, record, ModelConfig(), files)
        target.parent.mkdir(exist_ok=True)
        target.write_bytes((folder / f"{name}.mar").read_bytes())


def version_of(server, name):
    response = server.post(f"/predictions/{name}", json=[0])
    return response.json()[0][1] if response.is_success else response.status_code


@contextmanager
def steady_traffic(server):
    """Keeps eight callers sending. Any failed or wrong answer fails the test."""
    stop = threading.Event()

    def call(caller):
        answers = []
        while not stop.is_set():
            answers.append(server.predict([caller])[0][0])
        assert set(answers) == {caller}

    with ThreadPoolExecutor(8) as threads:
        callers = [threads.submit(call, caller) for caller in range(8)]
        try:
            yield
        finally:
            stop.set()
        for caller in callers:
            caller.result()
