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

_PREPARING_SCRIPT = """
import os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
from surehand.core.engine.loading import Loader, log_load_failure
from surehand.core.errors import SetupError
from surehand.core.logs import log_to_stderr

log_to_stderr()
spec, result_file = pickle.load(sys.stdin.buffer)
try:
    os.chdir(spec.handler.path.parent)  # As on a server
    Loader(spec).engine()
    result_file.write_text("")
except SetupError as error:
    log_load_failure(error)
    result_file.write_text(str(error), "utf-8", "replace")
sys.stdout.flush()
os._exit(0)
"""


def prepare(spec: ModelSpec) -> None:
    """Load the model in a process of its own, which leaves its exports in `spec.prepare_in`."""
    assert spec.prepare_in
    result_file = spec.prepare_in.with_suffix(".txt")
    if spec.config.settings.device != "cpu":
        spec = replace(spec, config=spec.config.with_settings({"device": "auto"}))
    code = subprocess.run(
        [sys.executable, "-c", _PREPARING_SCRIPT],
        input=pickle.dumps((spec, result_file)),
        cwd=result_file.parent,  # Where nothing can shadow a module
    ).returncode
    if code or not result_file.exists():
        raise SetupError(f"Preparing crashed with exit code {code}, so nothing was written.")
    if cause := result_file.read_text("utf-8"):
        raise SetupError(f"The model could not be prepared, so nothing was written. {cause}")


def try_archive(archive: Archive, scratch: Path) -> dict[str, Any]:
    """Load the archive and run its examples. Returns the worker's description of itself."""
    root, result_file = scratch / "trial", scratch / "result_file.json"
    root.mkdir()
    archive.unpack(root)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "PYTHONSAFEPATH") and not is_setting_variable(name)
    }
    if archive.config.settings.device != "cpu":
        environment["SUREHAND_DEVICE"] = "auto"  # The machine that packs may have no GPU.
    worker = Path(__file__).with_name("trial_worker.py")
    command = [sys.executable, str(worker), ENTRY_MODULE, FILE_NAME, archive.name, str(result_file)]
    code = subprocess.run(command, cwd=root, env=environment, stdin=subprocess.DEVNULL).returncode
    if code or not result_file.exists():
        raise SetupError(f"The trial run crashed with exit code {code}, so nothing was written.")
    description: dict[str, Any] = json.loads(result_file.read_bytes())
    if not description["loaded"]:
        cause = description["error"].replace(f"{root}{os.sep}", "")
        raise SetupError(f"The archive failed its trial run, so nothing was written. {cause}")
    return description
