"""What `serve` was asked to serve, as its files stand now."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from surehand.archive.helpers import needs_of
from surehand.archive.reading import Archive, read_archive
from surehand.archive.sources import Source, archives_at, check_name
from surehand.config.manifest import version_order
from surehand.errors import SetupError
from surehand.logs import logger
from surehand.model_config import CONFIG_NAMES

Stamp = frozenset[tuple[Path, int, int, int]]
"""Some files' times, sizes and inodes. It changes when they do."""


class Entry(NamedTuple):
    """One version of one model."""

    source: str
    stamp: Stamp


class Lineup:
    def __init__(
        self,
        text: str,
        opener: Callable[[str, Path], Source],
        config_file: Path | None,
        scratch: Path,
        is_watched: bool,
    ) -> None:
        """`opener` takes a SOURCE and a private folder."""
        self._text = text
        self._opener = opener
        self._config_files = [config_file] if config_file else []
        self._scratch = scratch
        self._is_watched = is_watched
        self._path = Path(text).expanduser()
        self._is_store = self._path.is_dir() and bool(archives_at(self._path))
        self._renamed: dict[str, str] = {}
        self._sole: Source | None = None
        self._code: set[Path] = set()
        self._code_stamp: Stamp | None = None

    def open_all(self, name: str | None) -> dict[Entry, Source]:
        """One that cannot be opened is logged and left out, unless it is the only one."""
        if not self._is_store:
            source = self._open(self._text)
            self._sole = source = replace(source, name=check_name(name or source.name))
            return {self.entries()[source.name]: self._pinned(source)}
        paths = archives_at(self._path)
        if len(paths) == 1:
            source = self._open(str(paths[0]))
            self._renamed[source.name] = name = check_name(name or source.name)
            return {self.entries()[name]: replace(source, name=name)}
        entries = self.entries()
        if name and name not in entries:
            logger.warning("--name is for one model. These keep their own: %s.", ", ".join(entries))
        opened = {}
        for model, entry in entries.items():
            try:
                opened[entry] = self.open(model, entry)
            except SetupError as error:
                logger.error("Leaving out %s. %s", model, error)
        if not opened:
            raise SetupError(f"No archive in {self._text} can be served. The causes are above.")
        return opened

    def open(self, name: str, entry: Entry) -> Source:
        return self._pinned(replace(self._open(entry.source), name=check_name(name)))

    def stamp(self) -> Stamp:
        """Of everything. It is cheap enough to poll."""
        files = archives_at(self._path) if self._is_store else self._files_of_sole()
        return _stamp([*files, *self._config_files])

    def entries(self) -> dict[str, Entry]:
        """By the model's name. Of several versions in a store, the highest."""
        if self._sole:
            return {self._sole.name: Entry(self._text, self.stamp())}
        chosen: dict[str, Archive] = {}
        archives = self._readable_archives()
        for archive in sorted(archives, key=lambda each: version_order(each.version), reverse=True):
            name = self._renamed.get(archive.name, archive.name)
            if chosen.setdefault(name, archive) is not archive:
                logger.info(
                    "Passing over %s, since %s is no older.", archive.path, chosen[name].path
                )
        return {
            name: Entry(str(archive.path), _stamp([archive.path, *self._config_files]))
            for name, archive in sorted(chosen.items())
        }

    def _readable_archives(self) -> Iterable[Archive]:
        for path in archives_at(self._path):
            try:
                yield read_archive(path)
            except Exception as error:  # Whatever is wrong with one, the others go on.
                logger.error("Leaving out %s. %s", path.name, error)

    def _open(self, text: str) -> Source:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            return self._opener(text, folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _pinned(self, source: Source) -> Source:
        """A worker that is replaced must get the code that its model began with."""
        if source.archive or not self._is_watched:
            return source
        files = needs_of(source.handler.path, source.model_dir).code
        pinned = {path: path.read_bytes() for path in files}
        return replace(source, handler=replace(source.handler, pinned=pinned))

    def _files_of_sole(self) -> list[Path]:
        source = self._sole
        if not source or source.archive or not self._is_watched:
            return [self._path]
        if source.handler.path.is_relative_to(source.scratch):  # A ready-made handler
            return [path for path in source.model_dir.glob("[!.]*") if path.suffix != ".log"]
        handler = source.handler.path
        if self._code_stamp != (stamp := _stamp([handler.parent, *self._code])):
            self._code_stamp = stamp
            with suppress(SetupError, OSError):  # Opening it will say what is wrong.
                self._code = needs_of(handler, source.model_dir).code
        return [handler, *self._code, *(handler.with_name(name) for name in CONFIG_NAMES)]


def _stamp(paths: Iterable[Path]) -> Stamp:
    found = set()
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            found.add((path, status.st_mtime_ns, status.st_size, status.st_ino))
    return frozenset(found)
