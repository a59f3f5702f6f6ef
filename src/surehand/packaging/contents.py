"""Which of a folder's files belong in an archive."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.torchserve_files.members import MANIFEST
from surehand.torchserve_files.secret_files import (
    SECRET_TEXT,
    SMALL_FILE_BYTES,
    is_named_like_a_secret,
)

_LEFT_OUT = {
    "training state": (
        *("optimizer.pt", "optimizer.bin", "optimizer.pth", "optimizer.safetensors"),
        *("*optim_states.pt", "scheduler.pt", "scheduler.bin", "rng_state*.pth"),
        *("random_states_*.pkl", "trainer_state.json", "training_args.bin"),
        *("events.out.tfevents.*", "wandb", "mlruns"),
    ),
    "hidden": (".*",),
    "an earlier archive": ("*.mar",),
    "not needed to serve": (
        *("__pycache__", "__macosx", "node_modules", "*.egg-info", "thumbs.db", "nohup.out"),
        *("*.pyc", "*.log", "*.ipynb", "*.swp", "*~"),
    ),
}


@dataclass
class ArchiveContents:
    code: Collection[Path]
    """The modules that the handler imports. They are packed whatever their names."""
    skip: Collection[Path]
    """Resolved paths to leave out without telling the user."""
    keep: Sequence[str]
    """The `--keep` patterns, which override the rules for leaving files out."""
    files: dict[Path, Path] = field(default_factory=dict)
    """The source of each path in the archive."""
    left_out: dict[Path, str] = field(default_factory=dict)
    """The paths that were left out, each with the reason."""

    def add(self, paths: Iterable[Path], base: Path, into: str) -> None:
        """Add files and whole folders, keeping their paths relative to `base` under `into`."""
        waiting: list[tuple[Path, tuple[Path, ...]]] = [(path, ()) for path in paths]
        while waiting:
            path, ancestors = waiting.pop()
            real, relative = path.resolve(), path.relative_to(base)
            if real in self.skip or real in ancestors:
                continue
            if not self._is_wanted(path, relative) and (reason := _reason_to_leave_out(path)):
                self.left_out[relative] = reason
            elif path.is_dir():
                waiting += [(child, (*ancestors, real)) for child in path.iterdir()]
            elif path.is_file():
                self.files[into / relative] = path
            elif not path.exists():
                raise SetupError(f"{path} is a link to a file that is not there. Remove it.")

    def _is_wanted(self, path: Path, relative: Path) -> bool:
        if path.name.startswith(".") and path.is_dir():
            return False  # The archiver drops hidden folders, whatever it is given.
        return path in self.code or any(relative.match(pattern) for pattern in self.keep if pattern)


def _reason_for_name(name: str) -> str | None:
    if is_named_like_a_secret(name):
        return "a secret"
    for reason, patterns in _LEFT_OUT.items():
        if any(fnmatch(name, pattern) for pattern in patterns):
            return reason
    return None


def _reason_to_leave_out(path: Path) -> str | None:
    name = path.name.lower()
    if reason := _reason_for_name(name):
        return reason
    if name == "scaler.pt" and any(path.parent.glob("optimizer.*")):
        return "training state"
    if path.is_dir():
        return _reason_to_leave_out_folder(path)
    is_small = path.is_file() and path.stat().st_size <= SMALL_FILE_BYTES
    return "a secret" if is_small and SECRET_TEXT.search(path.read_bytes()) else None


def _reason_to_leave_out_folder(path: Path) -> str | None:
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        return "an environment"
    if (path / MANIFEST).exists():
        return "an unpacked archive"
    if re.fullmatch(r"checkpoint-\d+.*", path.name) and (path.parent / "config.json").exists():
        return "a checkpoint of the model beside it"
    return None
