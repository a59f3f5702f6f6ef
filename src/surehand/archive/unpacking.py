"""Unpacking a zip archive, never outside its folder and never without bound."""

from __future__ import annotations

import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from surehand.config.members import (
    Damaged,
    Member,
    Members,
    lands_outside,
    read_members,
    zip_entries,
)
from surehand.deployment.archives import is_code_or_config
from surehand.errors import SetupError

MAX_GROWTH = 100  # Weights hardly compress, and text by a factor of ten.
ALWAYS_ALLOWED_BYTES = 1_000_000_000


def is_inside(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts


def _plainly_inside(path: Path) -> Iterator[Member]:
    """Stricter than TorchServe, which drops a leading slash."""
    for member, read in zip_entries(path):
        if not is_inside(member.filename):
            raise lands_outside(path, member.filename)
        yield member.filename, member.file_size, read


def members_to_unpack(path: Path) -> Members:
    members = read_members(path, is_code_or_config, _plainly_inside)
    if members.total_size > max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * path.stat().st_size):
        raise SetupError(
            f"{path} unpacks to {members.total_size:,} bytes, over {MAX_GROWTH} times its size. "
            "If that is right, pack it without compression."
        )
    return members


def extract(path: Path, folder: Path) -> None:
    needed, free = members_to_unpack(path).total_size, shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(
            f"{path} unpacks to {needed:,} bytes and {folder} has {free:,} free. "
            "Point TMPDIR at a larger disk."
        )
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder)  # It makes no links, and stops at each member's stated size.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise Damaged(path, f"it is not a whole zip archive ({error})") from None
    except OSError as error:
        raise SetupError(f"Cannot unpack {path} into {folder}: {error.strerror}.") from None
