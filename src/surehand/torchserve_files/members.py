"""The files in a `.mar`, a `.tar.gz` or an unpacked folder. Only small ones are ever read."""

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

from surehand.adapters.record import METADATA_FILE
from surehand.core.errors import SetupError, quote
from surehand.core.model_config import MAX_FILE_BYTES
from surehand.torchserve_files import sagemaker

MANIFEST = "MAR-INF/MANIFEST.json"
MAX_FILES = 100_000
_MAX_KEPT_BYTES = 200_000_000
# Listing a .tar.gz means inflating all of it, so its size is bounded. Weights hardly compress.
_MAX_GZIP_BYTES, _MAX_GZIP_RATIO = 4 * 2**30, 50
DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError),
    *(RuntimeError, ValueError, LookupError, OverflowError),
)

Member = tuple[str, int, "Callable[[], bytes] | None"]
"""A member's name, its size, and a function that reads it. A folder has no such function."""
_Lister = Callable[[Path], Iterator[Member]]


class DamagedArchive(SetupError):
    """The archive cannot be unpacked."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path}: {problem}. Copy or pack it again.")
        self.problem = problem


@dataclass
class Members:
    path: Path
    lister: _Lister | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    texts: dict[str, bytes] = field(default_factory=dict)
    """The content of the files that `keep` selected."""
    repeated: list[str] = field(default_factory=list)
    total_size: int = 0
    count: int = 0
    """The number of members, including folders and repeated names."""

    @property
    def drops_top_folder(self) -> bool:
        """Whether the names lack the one folder that a .tar.gz for TorchServe holds."""
        return self.lister is not _whole_tar

    def read(self, name: str) -> bytes | None:
        """The content of a small file, or None if the archive has no such file."""
        if name not in self.sizes:
            return None
        if self.sizes[name] > MAX_FILE_BYTES:
            raise SetupError(
                f"{self.path}: {quote(name)} is over {MAX_FILE_BYTES:,} bytes, too large for a "
                "config. Move data to its own file."
            )
        if name not in self.texts:
            self.texts |= read_members(self.path, lambda each, _: each == name, self.lister).texts
        return self.texts.get(name)


def is_code_or_config(name: str, _size: int) -> bool:
    """The files that an `Archive` usually reads. Reading any other takes a second pass."""
    return name in (MANIFEST, METADATA_FILE) or name.endswith((".py", ".txt", ".yaml", ".yml"))


def read_members(
    path: Path,
    keep: Callable[[str, int], bool] = is_code_or_config,
    lister: _Lister | None = None,
) -> Members:
    """List the members as TorchServe would unpack them, unless another `lister` is given."""
    members = _read_members(path, keep, lister)
    if members.lister is _tar and MANIFEST not in members.sizes:
        # SageMaker's model.tar.gz has no top folder, so code/ may have been taken for one.
        names = [*members.sizes, *(f"{sagemaker.CODE}/{name}" for name in members.sizes)]
        whole = _read_members(path, keep, _whole_tar) if sagemaker.is_model(names) else members
        return whole if sagemaker.is_model(whole.sizes) else members
    return members


def _read_members(path: Path, keep: Callable[[str, int], bool], lister: _Lister | None) -> Members:
    if not (path.is_dir() or path.is_file()):  # Opening a pipe would wait for ever.
        path.stat()
        raise SetupError(f"{path} is not a regular file, so it is not a model archive.")
    is_zip = path.name.endswith(".mar")
    lister = lister or (_folder if path.is_dir() else _java_zip if is_zip else _tar)
    members, kept = Members(path, lister), 0
    try:
        for written, size, read in lister(path):
            name = member_path(path, written)
            members.count += 1
            is_kept = size <= MAX_FILE_BYTES and keep(name, size)
            kept += size if is_kept else 0
            if members.count > MAX_FILES or kept > _MAX_KEPT_BYTES:
                limits = f"{MAX_FILES:,} files, or {_MAX_KEPT_BYTES:,} bytes of small ones"
                raise SetupError(f"{path} holds over {limits}. Pack only what the model needs.")
            if read:
                if name in members.sizes:
                    members.repeated.append(name)
                members.sizes[name] = size
                members.total_size += size
                if is_kept:
                    members.texts[name] = read()
    except (*DAMAGE, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        kind = ".tar.gz" if lister in (_tar, _whole_tar) else "zip"
        raise DamagedArchive(path, f"it is not a whole {kind} archive") from None
    return members


def member_path(path: Path, written: str) -> str:
    name = os.path.normpath(written.lstrip("/"))
    if ".." in PurePosixPath(name).parts:
        raise outside_error(path, written)
    return name


def outside_error(path: Path, name: str) -> DamagedArchive:
    return DamagedArchive(path, f"its file {quote(name)} would land outside its folder")


def _java_zip(path: Path) -> Iterator[Member]:
    for member, read in zip_entries(path):
        if member.compress_type == zipfile.ZIP_STORED and member.flag_bits & 8:
            raise DamagedArchive(
                path, "it was streamed without compression, which Java does not read"
            )
        yield member.filename, member.file_size, read


def zip_entries(path: Path) -> Iterator[tuple[zipfile.ZipInfo, Callable[[], bytes] | None]]:
    with zipfile.ZipFile(path) as archive:

        def read(member: zipfile.ZipInfo) -> bytes:
            with archive.open(member) as file:
                return file.read(member.file_size)

        for member in archive.infolist():
            # Java reads only these two methods, and zipfile inflates others without a limit.
            is_plain = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            if member.flag_bits & 1 or not is_plain:
                raise DamagedArchive(path, "it is encrypted, or compressed with more than deflate")
            yield member, None if member.is_dir() else partial(read, member)


class _BoundedGzip(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        """Refuse a huge read: tarfile reads a header of whatever length the archive states."""
        if size is None or not 0 <= size <= 2 * MAX_FILE_BYTES:
            raise tarfile.HeaderError
        return super().read(size)


def _tar(path: Path, drops_top_folder: bool = True) -> Iterator[Member]:
    for name, member, archive in tar_entries(path, drops_top_folder):
        if file := member.isfile() and archive.extractfile(member):
            yield name, member.size, file.read
        else:  # TorchServe unpacks a link as an empty file.
            yield name, 0, None if member.isdir() else bytes


_whole_tar = partial(_tar, drops_top_folder=False)


def tar_entries(
    path: Path, drops_top_folder: bool = True
) -> Iterator[tuple[str, tarfile.TarInfo, tarfile.TarFile]]:
    """Yield each member and its name, from which TorchServe drops the top folder."""
    limit = max(_MAX_GZIP_BYTES, _MAX_GZIP_RATIO * path.stat().st_size)
    with _BoundedGzip(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            if member.offset_data + member.size > limit:
                raise SetupError(f"{path} unpacks to more than a model of its size would.")
            inner = member.name.partition("/")[2] if drops_top_folder else ""
            yield inner or member.name, member, archive
        stream.read(MAX_FILE_BYTES)  # Read past the padding, so that gzip verifies its checksum.


def holds_a_model(folder: Path) -> bool:
    try:
        return folder.is_dir() and (_root_of(folder) / MANIFEST).is_file()
    except PermissionError:  # A mounted volume may have an unreadable lost+found.
        return False


def _root_of(folder: Path) -> Path:
    """The archive's root. If the folder holds only one subfolder, TorchServe uses that."""
    inside = list(folder.iterdir())
    is_wrapper = len(inside) == 1 and inside[0].is_dir() and not sagemaker.is_model_folder(folder)
    return inside[0] if is_wrapper else folder


def _folder(path: Path) -> Iterator[Member]:
    if _root_of(path) == (path / MANIFEST).parent:
        raise DamagedArchive(path, "it holds only MAR-INF, with no handler or model beside that")
    for name, each in folder_entries(path):
        size = each.stat().st_size if each.is_file() else 0
        yield name, size, None if each.is_dir() else each.read_bytes if size else bytes


def folder_entries(path: Path) -> Iterator[tuple[str, Path]]:
    """Yield each folder and then its files. Links are followed, unless they form a cycle."""
    root = _root_of(path)
    for text, subfolders, names in os.walk(root, followlinks=True):
        folder = Path(text)
        above = {os.path.realpath(each) for each in (folder, *folder.parents)}
        subfolders[:] = sorted(n for n in subfolders if os.path.realpath(folder / n) not in above)
        for each in (folder, *filter(Path.is_file, map(folder.joinpath, sorted(names)))):
            yield str(each.relative_to(root)), each
