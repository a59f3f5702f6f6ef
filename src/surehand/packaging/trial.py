"""The two times that `pack` loads the model: to prepare its exports, and to try the archive."""

from __future__ import annotations

import asyncio
import errno
import json
import os
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from surehand.core.devices.processes import kill_group, kill_on_stdin_close
from surehand.core.engine.loading import ModelSpec
from surehand.core.errors import SetupError, counted
from surehand.core.model_config import FILE_NAME
from surehand.core.scratch import scratch_folder
from surehand.packaging.archiver import ENTRY_MODULE
from surehand.packaging.outside_files import outside_files
from surehand.packaging.seccomp import watching
from surehand.packaging.trial_environment import trial_environment
from surehand.torchserve_files.archive import Archive
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool

_FAILED = "The archive failed its trial run, so nothing was written."
_MOVE = "Move what it needs into the model folder and open it through model_dir"
_OR_SKIP = "or add --no-trial if it will be there where the model is served."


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
    archive.unpack(scratch / "trial")
    try:
        return _try(archive, scratch / "trial", sees_native_reads=True)
    except SetupError as error:
        # While the kernel reports an open, a signal that the handler handles makes it fail.
        if os.strerror(errno.EINTR) not in str(error):
            raise
    return _try(archive, scratch / "trial", sees_native_reads=False)


def _try(archive: Archive, root: Path, sees_native_reads: bool) -> dict[str, Any]:
    result_file, log_file = root.with_name("result.json"), root.with_name("opened.log")
    log_file.write_bytes(b"")
    # Files' times come from a coarser clock than Python's.
    started_ns = log_file.stat().st_ctime_ns
    worker = Path(__file__).with_name("trial_worker.py")
    command = [sys.executable, str(worker), ENTRY_MODULE, FILE_NAME, archive.name]
    command += [str(result_file), str(log_file)]
    with scratch_folder() as temporary:
        environment = trial_environment(temporary)
        if archive.config.settings.device != "cpu":
            environment["SUREHAND_DEVICE"] = "auto"  # The machine that packs may have no GPU.
        code, opened = _run(command, root, environment, sees_native_reads)
    if code or not result_file.exists():
        raise SetupError(f"The trial run crashed with exit code {code}, so nothing was written.")
    description: dict[str, Any] = json.loads(result_file.read_bytes())
    import_path, *logged = map(json.loads, log_file.read_bytes().split(b"\n")[:-1])
    opened = {each for each in (*opened, *map(tuple, logged)) if each[0] != str(worker)}
    home, cause = environment["HOME"], description.get("error", "").replace(f"{root}{os.sep}", "")
    if model_id := _wanted_from_the_hub([name for name, _ in logged], home):
        raise SetupError(
            f"{_FAILED} It asked Hugging Face for {model_id}, but the trial is offline and has an "
            f"empty cache. Give that id as --model-dir and load it from model_dir, {_OR_SKIP}"
        )
    if home in cause or "the trial is offline" in cause:
        raise SetupError(
            f"{_FAILED} {cause.replace(home, '~').rstrip('.')}. The trial has an empty home folder "
            f"and empty caches. {_MOVE}, {_OR_SKIP}"
        )
    if "FileNotFoundError" in cause:
        raise SetupError(f"{_FAILED} {cause.rstrip('.')}. {_MOVE}, {_OR_SKIP}")
    if not description["loaded"]:
        needs_service = "Connect" in cause or "Timeout" in cause
        advice = " If it needs a service that is not here, add --no-trial." if needs_service else ""
        raise SetupError(f"{_FAILED} {cause}{advice}")
    if files := outside_files(opened, root, import_path, started_ns):
        more = f" and {counted(len(files) - 1, 'more file')}" if len(files) > 1 else ""
        raise SetupError(
            f"{_FAILED} It read {str(files[0])!r}{more} outside the archive. {_MOVE}, {_OR_SKIP}"
        )
    return description


def _wanted_from_the_hub(paths: list[str], home: str) -> str | None:
    """Return the id of the first model that was looked for in the trial's empty cache."""
    wanted = (each.partition("/models--")[2] for each in paths if each.startswith(home))
    return next((each.partition("/")[0].replace("--", "/") for each in wanted if each), None)


def _run(
    command: list[str], folder: Path, environment: dict[str, str], is_watched: bool
) -> tuple[int, set[tuple[str, int]]]:
    """Run a command, and leave none of its processes, even if `pack` dies.

    Returns its exit code, and the files that the kernel saw it open.
    """
    opened: set[tuple[str, int]] = set()
    unwatched: AbstractContextManager[tuple[list[str], list[int]]] = nullcontext((command, []))
    with (
        watching(command, opened) if is_watched else unwatched as (watched, descriptors),
        subprocess.Popen(
            kill_on_stdin_close(watched),
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        ) as process,
    ):
        try:
            return process.wait(), opened.copy()
        finally:
            kill_group(process.pid)
