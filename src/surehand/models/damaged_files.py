"""Names the damaged file of a folder that failed to load, which the libraries' errors do not."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from surehand.core.errors import SetupError, quote
from surehand.models.base import read_json

_TORCH_SUFFIXES = (".bin", ".pt", ".pt2", ".pth", ".ckpt")
_JSON_FILES = ("*config.json", "*.index.json", "tokenizer.json", "vocab.json", "modules.json")
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def naming_damaged_files(folder: Path) -> Iterator[None]:
    """If a library fails in this block, blame a file that transformers reads, if one is damaged."""
    try:
        yield
    except SetupError:
        raise
    except Exception:
        # A clone may hold pointers for the formats that it does not use.
        weights = [*folder.rglob("*.safetensors")] or [*folder.rglob("*model*.bin")]
        check_not_damaged(sorted([*weights, *folder.glob("tokenizer*")]))
        for pattern in _JSON_FILES:
            for file in sorted(folder.glob(pattern)):
                read_json(_original(file))
        _check_has_modules(folder)
        raise


def check_not_damaged(files: Iterable[Path]) -> None:
    for file in map(_original, filter(Path.is_file, files)):
        with file.open("rb") as content:
            start = content.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            raise SetupError(
                f"{file} is only a Git LFS pointer to the real file. Run `git lfs pull` in its "
                "folder."
            )
        if not _is_whole(file, start):
            raise SetupError(f"{file} is damaged or cut short. Copy or download it again.")


def _check_has_modules(folder: Path) -> None:
    """Name a missing part of a sentence-transformers model. Normalize has no files."""
    modules = read_json(folder / "modules.json")
    for module in modules if isinstance(modules, list) else ():
        name = str(module.get("path", "")) if isinstance(module, dict) else ""
        if "Normalize" not in name and not (folder / name).is_dir():
            raise SetupError(
                f"{folder} has no subfolder {quote(name)}, which modules.json lists. Copy the "
                "model again, with its subfolders."
            )


def _original(file: Path) -> Path:
    """Return the user's file in place of a link to it in a temporary folder."""
    while file.is_symlink() and file.readlink().name == file.name:
        file = file.parent / file.readlink()
    return file


def _is_whole(file: Path, start: bytes) -> bool:
    if file.suffix in _TORCH_SUFFIXES:  # torch writes zip files, whose index is at the end.
        return bool(start) and (not start.startswith(b"PK") or zipfile.is_zipfile(file))
    if file.suffix == ".safetensors" and find_spec("safetensors"):
        from safetensors import SafetensorError, safe_open

        try:
            safe_open(file, "numpy")
        except SafetensorError:
            return False
    return True
