"""Unpacking a zip archive, never outside its folder and never without bound."""

from __future__ import annotations

import shutil
import zipfile
from pathlib import Path, PurePosixPath

from surehand.errors import SetupError, quote

MAX_FILES = 100_000
MAX_GROWTH = 100  # Weights hardly compress, and text by a factor of ten.
ALWAYS_ALLOWED_BYTES = 1_000_000_000
# zipfile inflates the others in memory with no limit, and TorchServe cannot read them.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def is_inside(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts


def check_members(archive: zipfile.ZipFile, path: Path) -> None:
    members = archive.infolist()
    if len(members) > MAX_FILES:
        raise SetupError(f"{path} has over {MAX_FILES:,} files. Pack only what the model needs.")
    for member in members:
        if not is_inside(member.filename):
            raise SetupError(
                f"{path} would write {quote(member.filename)} outside its folder. Pack it again."
            )
        if member.compress_type not in _METHODS:
            raise SetupError(f"{path} is compressed with more than deflate. Pack it again.")
    size = _unpacked_size(archive)
    if size > max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * path.stat().st_size):
        raise SetupError(
            f"{path} unpacks to {size:,} bytes, over {MAX_GROWTH} times its size. "
            "If that is right, pack it without compression."
        )


def extract(archive: zipfile.ZipFile, path: Path, folder: Path) -> None:
    needed, free = _unpacked_size(archive), shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(
            f"{path} unpacks to {needed:,} bytes and {folder} has {free:,} free. "
            "Point TMPDIR at a larger disk."
        )
    try:
        archive.extractall(folder)  # It makes no links, and stops at each member's stated size.
    except OSError as error:
        raise SetupError(f"Cannot unpack {path} into {folder}: {error.strerror}.") from None


def _unpacked_size(archive: zipfile.ZipFile) -> int:
    return sum(member.file_size for member in archive.infolist())
