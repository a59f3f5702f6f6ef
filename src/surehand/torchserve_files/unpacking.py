"""Unpacking an archive safely: nothing lands outside the target folder, and sizes are bounded."""

from __future__ import annotations

import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from surehand.core.errors import SetupError, quote
from surehand.core.logs import logger
from surehand.torchserve_files.members import (
    DAMAGE,
    DamagedArchive,
    Member,
    Members,
    folder_entries,
    is_code_or_config,
    member_path,
    outside_error,
    read_members,
    tar_entries,
    zip_entries,
)

MAX_GROWTH = 100  # Weights hardly compress, and text by a factor of ten.
ALWAYS_ALLOWED_BYTES = 1_000_000_000
_COPY_BUFFER_BYTES = 1 << 20


def is_inside(name: str) -> bool:
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".mar" and not path.is_dir()


def _strict_zip(path: Path) -> Iterator[Member]:
    """List a zip and refuse absolute names. TorchServe would only drop the leading slash."""
    for member, read in zip_entries(path):
        if not is_inside(member.filename):
            raise outside_error(path, member.filename)
        yield member.filename, member.file_size, read


def members_to_unpack(path: Path) -> Members:
    members = read_members(path, is_code_or_config, _strict_zip if is_zip(path) else None)
    limit = max(ALWAYS_ALLOWED_BYTES, MAX_GROWTH * path.stat().st_size)
    if members.total_size > limit and not path.is_dir():
        raise SetupError(
            f"{path} unpacks to {members.total_size:,} bytes, over {MAX_GROWTH} times its size. "
            "If that is right, pack it without compression."
        )
    return members


def extract(members: Members, folder: Path) -> None:
    """Unpack into `folder`. The limits are checked again, as the file may have been replaced."""
    path = members.path
    try:
        if path.is_dir():
            _check_free_space(members, folder)
            _copy(path, folder)
        elif is_zip(path):
            _check_free_space(members_to_unpack(path), folder)
            with zipfile.ZipFile(path) as archive:
                archive.extractall(folder)  # zipfile makes no links and obeys stated sizes.
        else:
            _check_free_space(members, folder)
            _untar(members, folder)
    except DAMAGE as error:
        kind = "zip" if is_zip(path) else ".tar.gz"
        raise DamagedArchive(path, f"it is not a whole {kind} archive ({error})") from None
    except OSError as error:
        raise SetupError(f"Cannot unpack {path} into {folder}: {error.strerror}.") from None


def _check_free_space(members: Members, folder: Path) -> None:
    needed, free = members.total_size, shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(
            f"{members.path} unpacks to {needed:,} bytes and {folder} has {free:,} free. "
            "Point TMPDIR at a larger disk."
        )


def _untar(members: Members, folder: Path) -> None:
    """Write only plain files and folders, so that no link can lead out of `folder`."""
    bytes_left = members.total_size
    for count, (written, member, archive) in enumerate(tar_entries(members.path), 1):
        target = folder / member_path(members.path, written)
        bytes_left -= member.size if member.isfile() else 0
        if bytes_left < 0 or count > members.count:
            raise DamagedArchive(members.path, "it changed while it was read")
        if member.isdir():
            if "/" in member.name:  # The top folder is dropped.
                target.mkdir(parents=True, exist_ok=True)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            if content := member.isfile() and archive.extractfile(member):
                shutil.copyfileobj(content, file, _COPY_BUFFER_BYTES)
            else:
                message = "%s: %s is a link or a device, so it is left empty, as by TorchServe."
                logger.warning(message, members.path, quote(written))


def _copy(path: Path, folder: Path) -> None:
    """Copy an unpacked archive, because Python and handlers write into the model's folder."""
    for name, source in folder_entries(path):
        if source.is_dir():
            (folder / name).mkdir(exist_ok=True)
        else:
            shutil.copy(source, folder / name)
            (folder / name).chmod(source.stat().st_mode & 0o777 | 0o600)
