"""Changing files that another command may be changing at the same time."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait for the sole right to change the folder's files. Make the folder if it is missing.

    The lock is on the folder itself, so it leaves no file, and it ends with the process.
    """
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file in a `locked` folder. A file that it replaces keeps its owner and mode."""
    draft = path.with_name(".surehand.draft")
    draft.unlink(missing_ok=True)  # A command that was killed may have left it.
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                before = path.stat()
                with suppress(PermissionError):
                    os.chown(draft, before.st_uid, before.st_gid)
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
