"""What `serve` was asked to serve, as its files stand now."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.core.model_config import CONFIG_NAMES
from surehand.repository.archive_set import Listing, ModelVersion, Stamp, archive_set_at, stamp_of
from surehand.repository.dependencies import dependencies_of
from surehand.repository.sources import ModelSource, check_name


class ModelRepository:
    def __init__(
        self,
        text: str,
        opener: Callable[[ModelVersion, Path], ModelSource],
        config_file: Path | None,
        properties: Path | None,
        scratch: Path,
        is_watched: bool,
    ) -> None:
        """`opener` is given a private folder."""
        self._text = text
        self._opener = opener
        self._config_files = [config_file] if config_file else []
        self._scratch = scratch
        self._is_watched = is_watched
        self._roster = archive_set_at(Path(text).expanduser(), properties, self._config_files)
        self._sole: ModelSource | None = None
        """The model, if it is in no archive."""
        self._code: set[Path] = set()
        self._code_stamp: Stamp | None = None

    def open_all(self, name: str | None) -> dict[ModelVersion, ModelSource]:
        """One that cannot be opened is logged and left out, unless it is the only one."""
        if not self._roster:
            source = self._open(ModelVersion(self._text, frozenset()))
            self._sole = source = replace(source, name=check_name(name or source.name))
            return {self.entries()[source.key]: self._pinned(source)}
        listing = self._roster.listing()
        if listing.asked == 1:
            if listing.left_out:
                raise listing.left_out[0][1]
            (own,) = listing.entries
            self._roster.rename(own, name if name and not listing.is_named_by_config else own)
            listing = self._roster.listing()
        if name and name not in listing.entries:
            whose = "the config's" if listing.is_named_by_config else "their own"
            logger.warning(
                "Not using --name. Models keep %s: %s.", whose, ", ".join(listing.entries)
            )
        opened = {}
        for key, entry in _logged(listing).items():
            try:
                opened[entry] = self.open(entry)
            except SetupError as error:
                if listing.asked == 1:
                    raise
                logger.error("Leaving out %s. %s", key, error)
        if not opened:
            raise SetupError(f"No archive in {self._text} can be served. The causes are above.")
        return opened

    def open(self, entry: ModelVersion) -> ModelSource:
        name = check_name(entry.name)
        return self._pinned(replace(self._open(entry), name=name, is_default=entry.is_default))

    def stamp(self) -> Stamp:
        """Of everything. It is cheap enough to poll."""
        if self._roster:
            return self._roster.stamp()
        return stamp_of([*self._files_of_sole(), *self._config_files])

    def entries(self) -> dict[str, ModelVersion]:
        """By `ModelSource.key`."""
        if self._roster:
            return _logged(self._roster.listing())
        assert self._sole
        return {self._sole.key: ModelVersion(self._text, self.stamp(), self._sole.name)}

    def _open(self, entry: ModelVersion) -> ModelSource:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            return self._opener(entry, folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _pinned(self, source: ModelSource) -> ModelSource:
        """A worker that is replaced must get the code that its model began with."""
        if source.archive or not self._is_watched:
            return source
        files = dependencies_of(source.handler.path, source.model_dir).code
        pinned = {path: path.read_bytes() for path in files}
        return replace(source, handler=replace(source.handler, pinned=pinned))

    def _files_of_sole(self) -> list[Path]:
        source = self._sole
        if not source or not self._is_watched:
            return []
        if source.handler.path.is_relative_to(source.scratch):  # A ready-made handler
            return [path for path in source.model_dir.glob("[!.]*") if path.suffix != ".log"]
        handler = source.handler.path
        if self._code_stamp != (stamp := stamp_of([handler.parent, *self._code])):
            self._code_stamp = stamp
            with suppress(SetupError, OSError):  # Opening it will say what is wrong.
                self._code = dependencies_of(handler, source.model_dir).code
        return [handler, *self._code, *(handler.with_name(name) for name in CONFIG_NAMES)]


def _logged(listing: Listing) -> dict[str, ModelVersion]:
    for file, error in listing.left_out:
        logger.error("Leaving out %s. %s", file, error)
    return listing.entries
