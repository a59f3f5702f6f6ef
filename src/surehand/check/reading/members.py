"""The files in a `.mar`, a `.tar.gz` or an unpacked folder. Only small ones are ever kept."""

from __future__ import annotations

import gzip
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

from surehand.archive.contents import SMALL_FILE_BYTES
from surehand.errors import SetupError
from surehand.model_config import MAX_FILE_BYTES

_MOST_FILES = 100_000
_MOST_KEPT_BYTES = 200_000_000
_TEXT_ENDINGS = (".py", ".yaml", ".yml", ".txt", "MANIFEST.json")
# Weights hardly compress, and gzip has to be read through to reach the next name.
_MOST_GZIP_BYTES, _MOST_GZIP_RATIO = 4 * 2**30, 50
_DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError),
    *(RuntimeError, ValueError, LookupError, OverflowError),
)


class Damaged(Exception):
    """TorchServe cannot unpack it."""


@dataclass
class Members:
    sizes: dict[str, int] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    """The content of code, configs and whatever is small enough to be a key."""
    repeated: list[str] = field(default_factory=list)
    total_size: int = 0


_Member = tuple[str, int, Callable[[], bytes]]


def read_members(path: Path) -> Members:
    listing = _folder if path.is_dir() else _zip if path.name.endswith(".mar") else _tar
    members, kept = Members(), 0
    try:
        for count, (name, size, read) in enumerate(listing(path)):
            name = os.path.normpath(name.lstrip("/"))
            if ".." in PurePosixPath(name).parts:
                raise Damaged("it has a file that would land outside its folder")
            members.repeated += [name] * (name in members.sizes)
            members.sizes[name] = size
            members.total_size += size
            if size <= (MAX_FILE_BYTES if name.endswith(_TEXT_ENDINGS) else SMALL_FILE_BYTES):
                members.texts[name] = read()
                kept += size
            if count >= _MOST_FILES or kept > _MOST_KEPT_BYTES:
                limits = f"{_MOST_FILES:,} files, or {_MOST_KEPT_BYTES:,} bytes of small ones"
                raise SetupError(f"{path} holds over {limits}, which is too much to check.")
    except (*_DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        kind = "zip" if listing is _zip else ".tar.gz"
        raise Damaged(f"it is not a whole {kind} archive") from None
    return members


def _zip(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:

        def read(member: zipfile.ZipInfo) -> bytes:
            with archive.open(member) as file:
                return file.read(member.file_size)

        for member in archive.infolist():
            is_encrypted, is_streamed = member.flag_bits & 1, member.flag_bits & 8
            is_stored = member.compress_type == zipfile.ZIP_STORED and not is_streamed
            if is_encrypted or not (is_stored or member.compress_type == zipfile.ZIP_DEFLATED):
                raise Damaged("it is encrypted, or compressed in a way that Java does not read")
            if not member.is_dir():
                yield member.filename, member.file_size, partial(read, member)


class _BoundedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        """tarfile reads a header of whatever length the archive states."""
        if size is None or not 0 <= size <= 2 * MAX_FILE_BYTES:
            raise tarfile.HeaderError
        return super().read(size)


def _tar(path: Path) -> Iterator[_Member]:
    limit = max(_MOST_GZIP_BYTES, _MOST_GZIP_RATIO * path.stat().st_size)
    with _BoundedGzip(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for count, member in enumerate(archive):
            if member.offset_data + member.size > limit or count > _MOST_FILES:
                raise SetupError(f"{path} unpacks to more than a model of its size would.")
            if not member.isdir():
                # TorchServe drops the first folder, and makes a link an empty file.
                name = member.name.partition("/")[2] or member.name
                size = member.size if member.isfile() else 0
                yield name, size, partial(stream.read, size)


def _folder(path: Path) -> Iterator[_Member]:
    inside = list(path.iterdir())
    root = inside[0] if len(inside) == 1 and inside[0].is_dir() else path
    walked = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        walked.add(os.path.realpath(folder))
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if os.path.realpath(Path(folder, name)) not in walked
        ]
        for file in (Path(folder, name) for name in sorted(names)):
            if file.is_file():
                size = file.stat().st_size
                yield str(file.relative_to(root)), size, file.read_bytes if size else bytes
