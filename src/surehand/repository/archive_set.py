"""Which archives are served, under which names and on which terms, as their files stand now."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from surehand.core.errors import SetupError, quote, summarize
from surehand.core.logs import logger
from surehand.repository.classic_settings import (
    ANY_MACHINE,
    ClassicSettings,
    no_config,
    refusal,
    terms_of,
)
from surehand.repository.properties import read_properties, unmatched_in, unused_by, unused_in
from surehand.repository.sources import archives_at, holds_its_own_model, is_archive, key_of
from surehand.torchserve_files import archives, layout, startup
from surehand.torchserve_files.config import Config
from surehand.torchserve_files.manifest import version_order
from surehand.torchserve_files.members import MANIFEST, Members, holds_a_model
from surehand.torchserve_files.reading import Archive, read_archive
from surehand.torchserve_files.startup import Load, Model
from surehand.torchserve_files.unpacking import is_zip
from surehand.torchserve_files.unsupported import workflow, workflows_in

Stamp = frozenset[tuple[Path, int, int, int]]
"""Some files' times, sizes and inodes. It changes when they do."""


@dataclass(frozen=True)
class ModelVersion:
    """One version of one model."""

    source: str
    stamp: Stamp
    name: str = ""
    is_default: bool = True
    terms: ClassicSettings | None = None
    archive: Archive | None = field(default=None, compare=False)


@dataclass
class Listing:
    entries: dict[str, ModelVersion] = field(default_factory=dict)
    """By `Source.key`."""
    left_out: list[tuple[str, SetupError]] = field(default_factory=list)
    asked: int = 0
    """How many archives were to be loaded."""
    is_named_by_config: bool = False


def archive_set_at(
    path: Path, properties: Path | None, companions: list[Path]
) -> ArchiveSet | None:
    """None unless `path` is an archive, a store or a config.properties."""
    is_store = path.is_dir() and not holds_its_own_model(path)
    if is_archive(path) or (is_store and (archives_at(path) or workflows_in(path))):
        return ArchiveSet(path, properties, companions)
    if properties:
        raise SetupError(f"--config {properties} goes with an archive or a store, not {path}.")
    config = layout.config_in(path) if is_store else path
    if not (config and config.is_file() and layout.is_named_like_a_config(config)):
        return None
    if store := layout.store_of(read_properties(config), config):
        return ArchiveSet(store, config, companions)
    if is_store:
        return None
    raise SetupError(f"Found no model_store for {path}. Give the store, and --config {path}.")


class ArchiveSet:
    def __init__(self, path: Path, properties: Path | None, companions: list[Path]) -> None:
        """`companions` are files that every model depends on."""
        self._is_sole = is_archive(path)
        self._path, self._given, self._companions = path, properties, companions
        self._renamed: dict[str, str] = {}
        self._read: dict[Path, tuple[Stamp, Archive | SetupError]] = {}
        self._said: set[str] = set()

    def rename(self, old: str, new: str) -> None:
        """An archive that is served alone keeps that name, whatever replaces it."""
        self._renamed["" if self._is_sole else old] = new

    def stamp(self) -> Stamp:
        return stamp_of([*self._paths(), *self._companions, *filter(None, [self._properties()])])

    def listing(self) -> Listing:
        paths = self._paths()
        config = self._config(paths)
        loads = self._loads(config, paths)
        listing = Listing(asked=len(loads))
        listing.is_named_by_config = config.loads_models and not self._is_sole
        listing.left_out += filter(None, map(self._fault_of, loads))
        versions: dict[str, list[Model]] = {}
        registered = startup.models_of(config, loads, ANY_MACHINE)
        for line in [] if self._is_sole else unmatched_in(config, registered):
            self._warn(line)
        for model in registered:
            if model.load.archive:
                name = self._renamed.get("" if self._is_sole else model.name, model.name)
                versions.setdefault(name, []).append(model)
        for path in [] if self._is_sole else workflows_in(self._store()):
            self._warn(f"Leaving out {path.name}. {refusal(path, [workflow(path)])}")
        if not (versions or listing.left_out):
            if config.lists_models:
                raise SetupError(f"{config.source.name} loads no model. `surehand check` says why.")
            raise SetupError(f"{self._path} holds no model archive.")
        for name, models in sorted(versions.items()):
            self._add(name, models, config, listing)
        return listing

    def _add(self, name: str, models: list[Model], config: Config, listing: Listing) -> None:
        """Every version of a classic model is served, and only the default of surehand's."""
        default = startup.default_of(models)
        taken: dict[str, Path] = {}
        for model in (default, *(each for each in models if each is not default)):
            assert model.load.archive
            path = model.load.archive.path
            stamp, archive = self._read[path]
            assert isinstance(archive, Archive)
            if model.version in taken or (taken and not archive.is_classic):
                rival = taken.get(model.version, taken[default.version])
                self._inform(f"Passing over {path}, since {rival} is served as {name}.")
                continue
            taken[model.version] = path
            try:
                terms = terms_of(model, config) if archive.is_classic else None
                for line in unused_by(archive.contents, name) if terms else ():
                    self._warn(line)
            except SetupError as error:
                listing.left_out.append((path.name, error))
                continue
            stamp |= stamp_of(self._companions)
            entry = ModelVersion(str(path), stamp, name, model is default, terms, archive)
            listing.entries[key_of(name, model.version, entry.is_default)] = entry

    def _paths(self) -> list[Path]:
        if self._is_sole:
            return [self._path]
        found = archives_at(self._path)
        return [path for path in found if not self._is_other_tarball(path)]

    def _is_other_tarball(self, path: Path) -> bool:
        read = self._archive(path) if path.is_file() and not is_zip(path) else None
        if is_other := isinstance(read, Archive) and not read.contents.manifest:
            self._inform(f"Passing over {path}, which has no {MANIFEST}.")
        return is_other

    def _store(self) -> Path:
        return self._path.parent if self._is_sole else layout.store_in(self._path) or self._path

    def _properties(self) -> Path | None:
        if self._given or self._is_sole:
            return self._given
        named = os.environ.get("TS_CONFIG_FILE")
        return Path(named) if named else layout.config_for(self._path)

    def _config(self, paths: list[Path]) -> Config:
        """The one that `pack` writes beside surehand's own archives is for TorchServe alone."""
        read = map(self._archive, paths)
        if not (self._given or any(isinstance(each, Archive) and each.is_classic for each in read)):
            return no_config()
        if not (path := self._properties()):
            self._inform(f"With no {layout.CONFIG_NAME}, TorchServe's defaults hold.")
            return no_config()
        config = read_properties(path)
        self._inform(f"Using {path}.")
        for line in unused_in(config):
            self._warn(line)
        return config

    def _loads(self, config: Config, paths: list[Path]) -> list[Load]:
        """In the order of registration. For `all` that is the disk's, so here the highest leads."""
        store = archives.Store(self._store(), self._contents)
        if config.lists_models:
            loads = startup.loads_of(config, store)
            if not self._is_sole:
                for path in sorted(set(paths) - set(store.opened)):
                    self._inform(f"Passing over {path}, which the config does not load.")
                return loads
            for load in loads:
                if load.archive and load.archive.path == self._path:
                    return [load]
        found = sorted(map(store.open, paths), key=lambda a: version_order(a.version), reverse=True)
        return list(map(startup.load_alone, found))

    def _fault_of(self, load: Load) -> tuple[str, SetupError] | None:
        if load.archive:
            _, read = self._read[load.archive.path]
            return (load.archive.path.name, read) if isinstance(read, SetupError) else None
        url = load.alias if "://" in load.alias else load.url  # Its query's = makes it an alias.
        file = quote(url.partition("?")[0].rpartition("/")[2])  # The rest may hold a password.
        if "://" not in url:
            return file, SetupError(f"The config loads {file}, which is not in {self._store()}.")
        cure = f"Put {file} in {self._store()}, and give load_models its name"
        return file, SetupError(f"surehand fetches no archive from a URL. {cure}.")

    def _contents(self, path: Path) -> archives.Archive:
        read = self._archive(path) if path == self._path or not self._is_sole else None
        if isinstance(read, Archive):
            return read.contents
        return archives.Archive(path, Members(path), damage="it cannot be read")

    def _archive(self, path: Path) -> Archive | SetupError:
        """Once for each change, since a .tar.gz has to be read through."""
        stamp = stamp_of([path])
        if path not in self._read or self._read[path][0] != stamp:
            try:
                self._read[path] = stamp, read_archive(path)
            except SetupError as error:
                self._read[path] = stamp, error
            except Exception as error:  # Whatever is wrong with one, the others go on.
                cause = getattr(error, "strerror", None) or summarize(error)
                # With no stamp it is tried again: a change of rights leaves a stamp as it is.
                self._read[path] = frozenset(), SetupError(f"Cannot read {path}: {cause}.")
        return self._read[path][1]

    def _inform(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            logger.info("%s", line)

    def _warn(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            logger.warning("%s", line)


def stamp_of(paths: Iterable[Path]) -> Stamp:
    """An unpacked archive counts with every file in it."""
    found = set()
    for path in paths:
        for file in path.rglob("*") if holds_a_model(path) else [path]:
            with suppress(OSError):
                status = file.stat()
                found.add((file, status.st_mtime_ns, status.st_size, status.st_ino))
    return frozenset(found)
