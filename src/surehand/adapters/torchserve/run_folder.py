"""The folder through which `surehand serve` talks to the workers of its TorchServe.

Archives carry this code, so the variable and the file names are part of the archive format.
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
        """Return the path of the config that replaces the one in the model's archive."""
        return self.path / f"{model}.model-config.yaml"

    @property
    def url_file(self) -> Path:
        """It holds the default of `call_url`. An older archive would refuse that as a setting."""
        return self.path / "url"

    @contextmanager
    def batch(self) -> Iterator[bool]:
        """Make `close` wait while a worker answers a batch. Yield False once it was called."""
        with self._locked(fcntl.LOCK_SH):
            yield not (self.path / "closing").exists()

    def close(self) -> None:
        """Have workers refuse new batches, and wait for those that they have begun."""
        (self.path / "closing").touch()
        with self._locked(fcntl.LOCK_EX):
            pass

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        # This is a POSIX lock, because a pool that the model forks would inherit an flock.
        with (self.path / "batches.lock").open("a+b") as file:
            fcntl.lockf(file, kind)
            yield


def run_folder() -> RunFolder | None:
    return RunFolder(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None
