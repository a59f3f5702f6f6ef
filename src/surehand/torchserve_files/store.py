"""A model store: the folder of archives that TorchServe loads models from."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.torchserve_files import sagemaker
from surehand.torchserve_files.archive import Archive, open_archive
from surehand.torchserve_files.layout import STORE_NAMES
from surehand.torchserve_files.members import DAMAGE, MANIFEST, holds_a_model, tar_entries

ENDINGS = (".mar", ".tar.gz", ".tgz", ".model")
"""The endings of archive files. TorchServe reads a .mar as a zip and the others as a .tar.gz."""
AMBIGUOUS_ENDINGS = (".tgz", ".model")  # Data sets and tokenizers have these endings too.
_SKIPPED_BY_LOAD_ALL = ".tgz"  # TorchServe loads such a file only if the config names it.


@dataclass
class Store:
    path: Path
    opener: Callable[[Path], Archive] = open_archive
    opened: dict[Path, Archive] = field(default_factory=dict)

    def paths(self) -> list[Path]:
        """The files and folders that look like archives now. None of them is read through."""
        return sorted(filter(_looks_like_an_archive, self.path.glob("[!.]*")))

    def archives(self) -> list[Archive]:
        """The opened archives, without broken links, pipes and unrelated tarballs."""
        opened = (self.open(path) for path in self.paths() if path.is_file() or path.is_dir())
        return [archive for archive in opened if not is_unrelated_tarball(archive)]

    @cached_property
    def load_all_names(self) -> list[str]:
        """The names that `load_models=all` tries to load, whether or not they hold a model."""
        endings = tuple(set(ENDINGS) - {_SKIPPED_BY_LOAD_ALL})
        return sorted(
            each.name
            for each in self.path.iterdir()
            if not each.name.startswith(".")
            and (each.is_dir() or (each.is_file() and each.name.endswith(endings)))
        )

    def find(self, url: str) -> Archive | None:
        """The archive that TorchServe opens for a name in `load_models` or a `marName`."""
        if not url or ".." in url or "\0" in url or len(url.encode(errors="replace")) > 255:
            return None
        inside = self.path / re.split(r"[/\\]", url)[-1]
        if Path(url).is_absolute() and not inside.is_file() and Path(url).is_dir():
            return self.open(Path(url))
        exists = inside != self.path and (inside.is_file() or inside.is_dir())
        return self.open(inside) if exists else None

    def open(self, path: Path) -> Archive:
        if path not in self.opened:
            self.opened[path] = self.opener(path)
        return self.opened[path]


def find_store(folder: Path) -> Store:
    """The store that `pack` wrote in this folder, else the folder itself, else its model_store."""
    packed, other = (folder / name for name in STORE_NAMES)
    for path in (packed, folder, other):
        # A model_store that holds one unpacked archive looks like an archive itself.
        if set(Store(path).paths()) - {other}:
            return Store(path)
    raise SetupError(
        f"{folder} is not a folder of archives (.mar, .tar.gz, or folders with {MANIFEST})."
    )


def is_archive(path: Path) -> bool:
    """Whether a path from the command line names one archive, packed or unpacked."""
    return is_unpacked_archive(path) or (path.is_file() and path.name.lower().endswith(ENDINGS))


def is_unpacked_archive(folder: Path) -> bool:
    """The manifest must be at the top, because one level down it may be a store of one model."""
    return (folder / MANIFEST).is_file() or sagemaker.is_model_folder(folder)


def is_unrelated_tarball(archive: Archive) -> bool:
    return archive.path.name.endswith(AMBIGUOUS_ENDINGS) and not archive.is_model


def _looks_like_an_archive(path: Path) -> bool:
    if path.is_dir():
        return holds_a_model(path)
    if not path.name.endswith(AMBIGUOUS_ENDINGS):
        return path.name.endswith(ENDINGS)
    try:
        return path.is_file() and next(tar_entries(path), None) is not None
    except (*DAMAGE, OSError, SetupError):
        return False
