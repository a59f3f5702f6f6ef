"""The folder through which `surehand serve` and its TorchServe's workers speak.

Archives carry this code, so the variable and the files' names are part of their format.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

VARIABLE = "_SUREHAND_RUN"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def config_file(self, model: str) -> Path:
        """It stands in for the archive's own."""
        return self.path / f"{model}.model-config.yaml"

    @contextmanager
    def batch(self) -> Iterator[bool]:
        """Keeps `close` waiting while a worker answers. False if the server is closing."""
        with self._locked(fcntl.LOCK_SH):
            yield not (self.path / "closing").exists()

    def close(self) -> None:
        """Have workers refuse new batches, and wait for those that they have begun."""
        (self.path / "closing").touch()
        with self._locked(fcntl.LOCK_EX):
            pass

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        # A POSIX lock, since a pool that the model forks would inherit an flock.
        with (self.path / "batches.lock").open("a+b") as file:
            fcntl.lockf(file, kind)
            yield


def run_folder() -> RunFolder | None:
    return RunFolder(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None
