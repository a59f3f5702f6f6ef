"""Private. The handler for a file saved by TorchScript or by `torch.export`."""

from __future__ import annotations

import zipfile
from contextlib import suppress
from pathlib import Path

from surehand.models.base import CatalogEntry

TORCH_MODULE = CatalogEntry("TorchModule", (), "")
ENTRIES = (TORCH_MODULE,)

_SUFFIXES = (".pt", ".pt2", ".pth", ".ts", ".jit", ".torchscript")
# `torch.save` writes a zip file too, but with weights alone and none of these.
_SCRIPTED = {"constants.pkl"}
_EXPORTED = {"models/model.json", "serialized_exported_program.json"}


def recognise(folder: Path) -> CatalogEntry | None:
    return TORCH_MODULE if module_files(folder) else None


def module_files(folder: Path) -> list[Path]:
    candidates = (path for path in sorted(folder.iterdir()) if path.suffix in _SUFFIXES)
    return [path for path in candidates if _records(path) & (_SCRIPTED | _EXPORTED)]


def is_exported(path: Path) -> bool:
    return bool(_records(path) & _EXPORTED)


def _records(path: Path) -> set[str]:
    """The names in a zip file, less the top folder, which is whatever the file was first called."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {name.split("/", 1)[-1] for name in archive.namelist()}
    return set()
