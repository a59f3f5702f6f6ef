"""A path to a model's folder that stays valid for a worker and for the model's libraries."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from surehand.core.paths import real_path


def real_folder(folder: Path, scratch: Path) -> Path:
    """Return the folder's path without links. If it has none, return a mirror in `scratch`.

    A folder in another container has none. A library that resolves it does not find it, and a
    process that works inside it has no `os.getcwd()`.
    """
    folder = real_path(folder)
    if folder == folder.resolve():
        return folder
    mirror = Path(tempfile.mkdtemp(dir=scratch), folder.name)
    _mirror(folder, mirror)
    return mirror


def _mirror(folder: Path, target: Path) -> None:
    """Link each file, but copy code, which often finds its data by resolving its own path."""
    target.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            _mirror(path, target / path.name)
        elif path.suffix == ".py" and path.is_file():
            shutil.copyfile(path, target / path.name)
        else:
            (target / path.name).symlink_to(path)
