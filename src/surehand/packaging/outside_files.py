"""Which of the files that a trial run opened would be missing on another machine."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from surehand.packaging.trial_environment import HOME_SETTINGS
from surehand.torchserve_files.secret_files import (
    SECRET_TEXT,
    SMALL_FILE_BYTES,
    is_named_like_a_secret,
)

_SYSTEM = (
    *("/bin", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr"),
    *("/var/cache", "/var/db", "/var/lib", "/nix", "/snap", "/System", "/Library"),
    *("/opt/amazon", "/opt/homebrew", "/opt/intel", "/opt/nvidia", "/opt/rocm"),
)
# Docker's Python image suggests the first for a project, and removable disks are in the last.
_USERS_OWN = ("/usr/src", "/dev/shm", "/run/media")
_LIBRARY_OR_CERTIFICATE = re.compile(r".*\.(so(\.\d+)*|dylib|pem|crt)", re.DOTALL)


def outside_files(
    opened: Iterable[tuple[str, int]], archive: Path, import_path: list[str], started_ns: int
) -> list[Path]:
    """Return the model and data files outside the unpacked `archive` that the trial read.

    `opened` has the path and the flags of each attempt to open a file, `import_path` is where the
    trial's packages are installed, and `started_ns` is when it began.
    """
    packages = [each for each in import_path if each.endswith(("site-packages", "dist-packages"))]
    settings = [os.path.expanduser(f"~/{name}") for name in HOME_SETTINGS]  # noqa: PTH111
    expected = _prefixes([*_SYSTEM, sys.prefix, sys.base_prefix, *packages, *settings, archive])
    users_own = _prefixes(_USERS_OWN)
    installed = _prefixes([sys.prefix, sys.base_prefix, *packages, archive])
    packed = {file.name for file in archive.rglob("*")}

    def is_expected(name: str) -> bool:
        return f"{name}/".startswith(installed if name.startswith(users_own) else expected)

    found = set()
    for name, flags in opened:
        if is_expected(os.path.normpath(name)) or flags & os.O_WRONLY:
            continue
        # A file that would be created if it were missing is the handler's own, such as a database.
        if flags & os.O_CREAT and Path(name).name not in packed:
            continue
        with suppress(OSError, ValueError):
            file = Path(name)
            was_there = file.is_file() and file.stat().st_ctime_ns < started_ns
            if was_there and not is_expected(str(file.resolve())) and _belongs_in_archive(file):
                found.add(Path(os.path.normpath(name)))
    projects = [*map(Path, import_path), *_editable_projects(import_path)] if found else []
    return sorted(file for file in found if not _is_part_of_a_package(file, projects))


def _prefixes(folders: Iterable[str | Path]) -> tuple[str, ...]:
    return tuple(f"{form}/" for each in folders for form in (each, os.path.realpath(each)))


def _belongs_in_archive(file: Path) -> bool:
    if _LIBRARY_OR_CERTIFICATE.fullmatch(file.name) or is_named_like_a_secret(file.name):
        return False
    size = file.stat().st_size  # An empty file is a marker or a lock, such as /.dockerenv.
    return size > SMALL_FILE_BYTES or (size > 0 and not SECRET_TEXT.search(file.read_bytes()))


def _editable_projects(import_path: list[str]) -> list[Path]:
    """Return the folders of `pip install --editable`, which are not always on the import path."""
    texts = (each.read_text("direct_url.json") for each in metadata.distributions(path=import_path))
    return [
        Path(unquote(urlsplit(origin["url"]).path))
        for origin in map(json.loads, filter(None, texts))
        if origin.get("dir_info", {}).get("editable")
    ]


def _is_part_of_a_package(file: Path, projects: Collection[Path]) -> bool:
    """Tell a project's code and package data from the models that lie beside them."""
    inside = [each for each in (file, *file.parents) if any(p in each.parents for p in projects)]
    return file in projects or any(
        each.suffix in (".py", ".pyc", ".dist-info", ".egg-info") or (each / "__init__.py").exists()
        for each in inside
    )
