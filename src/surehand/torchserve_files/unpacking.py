"""Unpacking an archive safely: nothing lands outside the target folder, and sizes are bounded."""

from __future__ import annotations

import errno
import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from threading import Event
from typing import IO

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


def extract(members: Members, folder: Path, cancelled: Event | None = None) -> None:
    """Unpack into `folder`, which a failure removes. Setting `cancelled` causes one.

    The limits are checked again, as the file may have been replaced.
    """
    try:
        _extract(members, folder, cancelled or Event())
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Other models may need the space.
        raise


def _extract(members: Members, folder: Path, cancelled: Event) -> None:
    path = members.path
    try:
        folder.mkdir(exist_ok=True)
        _check_free_space(members_to_unpack(path) if is_zip(path) else members, folder)
        unpack = _copy if path.is_dir() else _unzip if is_zip(path) else _untar
        unpack(members, folder, cancelled)
    except DAMAGE as error:
        kind = "zip" if is_zip(path) else ".tar.gz"
        raise DamagedArchive(path, f"it is not a whole {kind} archive ({error})") from None
    except OSError as error:
        raise write_error(f"unpack {path} into {folder}", folder, error) from None


def write_error(action: str, folder: Path, error: OSError) -> SetupError:
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    cure = f" {_cure_for_full(folder)}" if is_full else ""
    return SetupError(f"Cannot {action}: {error.strerror}.{cure}")


def _cure_for_full(folder: Path) -> str:
    if folder.is_relative_to(Path(tempfile.gettempdir()).resolve()):
        return "Point TMPDIR at a larger disk, or free some space."
    return "Free some space on that disk."


def _check_free_space(members: Members, folder: Path) -> None:
    needed, free = members.total_size, shutil.disk_usage(folder).free
    if needed > free:
        raise SetupError(
            f"{members.path} unpacks to {needed:,} bytes and {folder} has {free:,} free. "
            + _cure_for_full(folder)
        )


def _write(content: IO[bytes], target: Path, cancelled: Event) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as file:
        while not cancelled.is_set():
            if not file.write(content.read(_COPY_BUFFER_BYTES)):
                return
    raise SetupError("The unpacking was cancelled.")


def _unzip(members: Members, folder: Path, cancelled: Event) -> None:
    with zipfile.ZipFile(members.path) as archive:
        for member in archive.infolist():
            target = folder / member_path(members.path, member.filename)
            if member.is_dir():
                target.mkdir(parents=True, exist_ok=True)
            else:
                with archive.open(member) as content:  # It ends at the member's stated size.
                    _write(content, target, cancelled)


def _untar(members: Members, folder: Path, cancelled: Event) -> None:
    """Write only plain files and folders, so that no link can lead out of `folder`."""
    bytes_left = members.total_size
    entries = tar_entries(members.path, members.drops_top_folder)
    for count, (written, member, archive) in enumerate(entries, 1):
        target = folder / member_path(members.path, written)
        bytes_left -= member.size if member.isfile() else 0
        if bytes_left < 0 or count > members.count:
            raise DamagedArchive(members.path, "it changed while it was read")
        if member.isdir():
            if "/" in member.name or not members.drops_top_folder:
                target.mkdir(parents=True, exist_ok=True)
            continue
        content = member.isfile() and archive.extractfile(member)
        _write(content or io.BytesIO(), target, cancelled)
        if not content:
            message = "%s: %s is a link or a device, so it is left empty, as by TorchServe."
            logger.warning(message, members.path, quote(written))


def _copy(members: Members, folder: Path, cancelled: Event) -> None:
    """Copy an unpacked archive, because Python and handlers write into the model's folder."""
    for name, source in folder_entries(members.path):
        if source.is_dir():
            (folder / name).mkdir(exist_ok=True)
        else:
            with source.open("rb") as content:
                _write(content, folder / name, cancelled)
            (folder / name).chmod(source.stat().st_mode & 0o777 | 0o600)
