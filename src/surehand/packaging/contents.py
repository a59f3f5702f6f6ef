"""Which of a folder's files belong in an archive."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.torchserve_files.layout import CONFIG_NAME
from surehand.torchserve_files.members import MANIFEST, MAX_FILES
from surehand.torchserve_files.secret_files import (
    SECRET_TEXT,
    SMALL_FILE_BYTES,
    any_of,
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
_LEFT_OUT_NAMES = {reason: any_of(globs) for reason, globs in _LEFT_OUT.items()}


def follow_links(path: Path) -> Path:
    """Like `Path.resolve`, which raises for a loop of links before Python 3.13."""
    return Path(os.path.realpath(path))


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
    outside: dict[Path, list[Path]] = field(default_factory=dict)
    """The other folders that links lead into, each with those links."""

    def add(self, paths: Iterable[Path], base: Path, into: str) -> None:
        """Add files and whole folders, keeping their paths relative to `base` under `into`."""
        home = follow_links(base)
        # Each path comes with the real paths of the folders that led to it.
        waiting: list[tuple[Path, tuple[Path, ...]]] = [(path, (home,)) for path in paths]
        while waiting:
            path, ancestors = waiting.pop()
            folder, is_link = ancestors[-1], path.is_symlink()
            real = follow_links(path) if is_link else folder / path.name
            if real in self.skip or real in ancestors:
                continue
            relative = path.relative_to(base)
            is_wanted = self._is_wanted(path, relative)
            if not is_wanted and (reason := _reason_to_leave_out(path)):
                self.left_out[relative] = reason
                continue
            if is_link and not path.exists():
                problem = "part of a loop of links" if real.is_symlink() else "a link to nothing"
                raise SetupError(f"{path} is {problem}. Remove it.")
            if is_link and not real.is_relative_to(home):
                if not is_wanted and any(real in each.parents for each in (home, folder)):
                    raise SetupError(
                        f"{path} is a link to {real}, a folder above it. Remove it, or add "
                        f"--keep {shlex.quote(str(relative))} to pack that whole folder."
                    )
                self.outside.setdefault(real if path.is_dir() else real.parent, []).append(relative)
            if path.is_dir():
                waiting += [(child, (*ancestors, real)) for child in path.iterdir()]
            elif path.is_file():
                self.files[into / relative] = path
            if len(self.files) > MAX_FILES:
                raise SetupError(
                    f"{base} holds over {MAX_FILES:,} files. Pack only what the model needs."
                )

    def _is_wanted(self, path: Path, relative: Path) -> bool:
        if path.name.startswith(".") and path.is_dir():
            return False  # The archiver drops hidden folders, whatever it is given.
        return path in self.code or any(relative.match(pattern) for pattern in self.keep if pattern)


def _reason_for_name(name: str) -> str | None:
    if is_named_like_a_secret(name):
        return "a secret"
    return next((reason for reason, names in _LEFT_OUT_NAMES.items() if names.match(name)), None)


def _reason_to_leave_out(path: Path) -> str | None:
    name = path.name.lower()
    if reason := _reason_for_name(name):
        return reason
    if path.is_symlink() and is_named_like_a_secret(follow_links(path).name.lower()):
        return "a link to a secret"
    if name == "scaler.pt" and any(path.parent.glob("optimizer.*")):
        return "training state"
    if _is_from_pack(path):
        return "an earlier output of pack"
    if path.is_dir():
        return _reason_to_leave_out_folder(path)
    is_small = path.is_file() and path.stat().st_size <= SMALL_FILE_BYTES
    return "a secret" if is_small and SECRET_TEXT.search(path.read_bytes()) else None


def _is_from_pack(path: Path) -> bool:
    """Whether it is the store or a config in an `--out` folder, which may hold other files too."""
    if path.name == "model-store":
        out = path.parent
    elif path.name.startswith(CONFIG_NAME) and path.parent.name == "config":
        out = path.parent.parent
    else:
        return False
    return (out / "config" / CONFIG_NAME).exists() and any(out.glob("model-store/*.mar"))


def _reason_to_leave_out_folder(path: Path) -> str | None:
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        return "an environment"
    if (path / MANIFEST).exists():
        return "an unpacked archive"
    if re.fullmatch(r"checkpoint-\d+.*", path.name) and (path.parent / "config.json").exists():
        return "a checkpoint of the model beside it"
    return None
