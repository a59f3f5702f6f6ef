"""Trying an archive in a clean process, the way TorchServe's worker would."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import SetupError
from surehand.core.model_config import FILE_NAME
from surehand.core.settings import is_setting_variable
from surehand.packaging.building import ENTRY_MODULE
from surehand.torchserve_files.archive import Archive

# `-c` puts the unpacked archive first on the path, so the carried copy of surehand is what runs.
_SCRIPT = f"""
import os, signal, sys, yaml
signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback.
from ts.context import Context, RequestProcessor
from {ENTRY_MODULE} import handle

name, verdict = sys.argv[1:]
del sys.argv[1:]
with open("{FILE_NAME}", "rb") as file:
    context = Context(name, os.getcwd(), {{}}, 1, 0, "", model_yaml_config=yaml.safe_load(file))
handle(None, context)
context.request_processor = [RequestProcessor({{"describe": "True"}})]
with open(verdict, "wb") as file:
    file.write(handle([{{}}], context)[0])
sys.stdout.flush()
os._exit(0)  # A thread that the handler started must not keep this alive.
"""
_PREPARING_SCRIPT = """
import os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
from surehand.core.engine.loading import Loader, log_load_failure
from surehand.core.errors import SetupError
from surehand.core.logs import log_to_stderr

log_to_stderr()
spec, verdict = pickle.load(sys.stdin.buffer)
try:
    os.chdir(spec.handler.path.parent)  # As on a server
    Loader(spec).engine()
    verdict.write_text("")
except SetupError as error:
    log_load_failure(error)
    verdict.write_text(str(error), "utf-8", "replace")
sys.stdout.flush()
os._exit(0)
"""


def prepare(spec: ModelSpec) -> None:
    """Load the model in a process of its own, which leaves its exports in `spec.prepare_in`."""
    assert spec.prepare_in
    verdict = spec.prepare_in.with_suffix(".txt")
    if spec.config.settings.device != "cpu":
        spec = replace(spec, config=spec.config.with_settings({"device": "auto"}))
    code = subprocess.run(
        [sys.executable, "-c", _PREPARING_SCRIPT],
        input=pickle.dumps((spec, verdict)),
        cwd=verdict.parent,  # Where nothing can shadow a module
    ).returncode
    if code or not verdict.exists():
        raise SetupError(f"Preparing crashed with exit code {code}, so nothing was written.")
    if cause := verdict.read_text("utf-8"):
        raise SetupError(f"The model could not be prepared, so nothing was written. {cause}")


def try_archive(archive: Archive, scratch: Path) -> dict[str, Any]:
    """Load the archive and run its examples. Returns the worker's description of itself."""
    root, verdict = scratch / "trial", scratch / "verdict.json"
    root.mkdir()
    archive.unpack(root)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "PYTHONSAFEPATH") and not is_setting_variable(name)
    }
    if archive.config.settings.device != "cpu":
        environment["SUREHAND_DEVICE"] = "auto"  # The machine that packs may have no GPU.
    command = [sys.executable, "-c", _SCRIPT, archive.name, str(verdict)]
    code = subprocess.run(command, cwd=root, env=environment, stdin=subprocess.DEVNULL).returncode
    if code or not verdict.exists():
        raise SetupError(f"The trial run crashed with exit code {code}, so nothing was written.")
    description: dict[str, Any] = json.loads(verdict.read_bytes())
    if not description["loaded"]:
        cause = description["error"].replace(f"{root}{os.sep}", "")
        raise SetupError(f"The archive failed its trial run, so nothing was written. {cause}")
    return description
