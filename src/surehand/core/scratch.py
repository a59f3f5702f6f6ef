"""Temporary folders that do not pile up when their process is killed.

Each folder holds a file that its owner keeps locked, and the kernel drops that lock however the
owner ends. Making a folder first removes those beside it whose lock is free.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK_FILE = ".surehand-owner.lock"


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private folder in the system's temporary folder, or a hidden one in `parent`."""
    prefix = ".surehand-" if parent else "surehand-"
    if not parent:
        # tempfile passes over a TMPDIR that is full, and abandoned folders may be what fills it.
        _sweep(Path(os.environ.get("TMPDIR") or "/tmp"), prefix)
        parent = Path(tempfile.gettempdir())
    _sweep(parent, prefix)
    temporary = tempfile.TemporaryDirectory(prefix=prefix, dir=parent)
    folder = Path(temporary.name).resolve()
    try:
        with (folder / f"{_LOCK_FILE}.new").open("wb") as lock:
            # The file gets its name only once it is locked. So no sweep takes a folder that is
            # still being made, or one on a file system that has no locks.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
                Path(lock.name).rename(folder / _LOCK_FILE)
            try:
                yield folder
            finally:
                _empty(folder)
    finally:
        with suppress(OSError):
            temporary.cleanup()


def _sweep(parent: Path, prefix: str) -> None:
    with suppress(OSError):
        for folder in parent.glob(f"{prefix}*"):
            with suppress(OSError):  # It has no lock file, or its owner is alive.
                _remove_if_abandoned(folder)


def _remove_if_abandoned(folder: Path) -> None:
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        return
    with os.fdopen(os.open(folder / _LOCK_FILE, os.O_WRONLY | os.O_NOFOLLOW), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _empty(folder)
    shutil.rmtree(folder)


def _empty(folder: Path) -> None:
    """Remove all but the lock file, so that a later sweep can finish an interrupted removal."""
    with suppress(OSError):
        for path in folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            elif path.name != _LOCK_FILE:
                path.unlink()
