"""The two times that `pack` loads the model: to prepare its exports, and to try the archive."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from surehand.core.devices.processes import kill_group, kill_on_stdin_close
from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import SetupError
from surehand.core.model_config import FILE_NAME
from surehand.core.scratch import scratch_folder
from surehand.core.settings import is_setting_variable
from surehand.packaging.archiver import ENTRY_MODULE
from surehand.torchserve_files.archive import Archive
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool


def prepare(spec: ModelSpec, folder: Path) -> None:
    """Load the model in a worker that runs in `folder` and exports it to `spec.prepare_in`."""
    if spec.config.settings.device != "cpu":  # The machine that packs may have no GPU.
        spec = replace(spec, config=spec.config.with_settings({"device": "auto"}))

    async def load() -> None:
        settings = replace(spec.config.settings, workers=1)
        async with WorkerPool("pack", in_processes(spec, folder), settings) as pool:
            await pool.loaded()

    try:
        asyncio.run(load())
    except SetupError as error:
        raise SetupError(
            f"The model could not be prepared, so nothing was written. {error}"
        ) from None


def try_archive(archive: Archive, scratch: Path) -> dict[str, Any]:
    """Load the archive and run its examples. Returns the worker's description of itself."""
    root, result_file = scratch / "trial", scratch / "result_file.json"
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
    code = _run(command, root, environment)
    if code or not result_file.exists():
        raise SetupError(f"The trial run crashed with exit code {code}, so nothing was written.")
    description: dict[str, Any] = json.loads(result_file.read_bytes())
    if not description["loaded"]:
        cause = description["error"].replace(f"{root}{os.sep}", "")
        raise SetupError(f"The archive failed its trial run, so nothing was written. {cause}")
    return description


def _run(command: list[str], folder: Path, environment: dict[str, str]) -> int:
    """Run a command, and leave none of its processes or temporary files, even if `pack` dies."""
    with (
        scratch_folder() as temporary,
        subprocess.Popen(
            kill_on_stdin_close(command),
            cwd=folder,
            env={**environment, "TMPDIR": str(temporary)},
            stdin=subprocess.PIPE,
            start_new_session=True,
        ) as process,
    ):
        try:
            return process.wait()
        finally:
            kill_group(process.pid)
