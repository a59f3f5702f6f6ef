"""Scanning a store, or one archive, for the model versions to serve and their settings."""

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
    classic_settings_of,
    no_config,
    read_properties,
    unmatched_in,
    unsupported_error,
    unused_by,
    unused_in,
)
from surehand.repository.multi_model import is_multi_model
from surehand.repository.sources import (
    archives_at,
    has_ready_made_handler,
    holds_its_own_model,
    key_of,
)
from surehand.torchserve_files import defaults, layout, sagemaker, startup
from surehand.torchserve_files.archive import Archive, open_for_serving
from surehand.torchserve_files.manifest import version_order
from surehand.torchserve_files.members import MANIFEST, Members, holds_a_model
from surehand.torchserve_files.properties import Config
from surehand.torchserve_files.startup import LoadRequest, RegisteredModel
from surehand.torchserve_files.store import Store, is_archive
from surehand.torchserve_files.unpacking import is_zip
from surehand.torchserve_files.unsupported import workflow, workflows_in

Fingerprint = frozenset[tuple[Path, int, int, int]]
"""The path, modification time, size and inode of some files. It changes when they do."""


@dataclass(frozen=True)
class ModelVersion:
    """One version of one model."""

    source: str
    fingerprint: Fingerprint
    name: str = ""
    is_default: bool = True
    classic_settings: ClassicSettings | None = None
    archive: Archive | None = field(default=None, compare=False)
    is_listed: bool = False

    @property
    def version(self) -> str:
        return self.archive.version if self.archive else defaults.MODEL_VERSION

    @property
    def contents(self) -> object:
        """It is equal for two scans unless the version has to be loaded again."""
        return self.fingerprint, self.classic_settings


@dataclass
class ScanResult:
    versions: dict[str, ModelVersion] = field(default_factory=dict)
    """The versions to serve, by `ModelSource.key`."""
    failures: list[tuple[str, SetupError]] = field(default_factory=list)
    requested: int = 0
    """How many archives were to be loaded."""
    is_named_by_config: bool = False


def scanner_for(
    path: Path, properties: Path | None, shared_files: list[Path], may_be_empty: bool = False
) -> StoreScanner | None:
    """A scanner for an archive, a store or a config.properties, or None for any other path.

    With `may_be_empty`, a folder that holds no model is a store too.
    """
    is_store = path.is_dir() and not holds_its_own_model(path)
    if is_archive(path) or (is_store and (archives_at(path) or workflows_in(path))):
        return StoreScanner(path, properties, shared_files, may_be_empty)
    is_empty = is_store and may_be_empty and not has_ready_made_handler(path)
    # With default_service_handler, the models in a store need no manifest.
    if (is_store and properties) or (is_empty and not layout.config_in(path)):
        return StoreScanner(path, properties, shared_files, may_be_empty)
    if properties:
        raise SetupError(f"--config {properties} goes with an archive or a store, not {path}.")
    config = layout.config_in(path) if is_store else path
    if not (config and config.is_file() and layout.is_named_like_a_config(config)):
        return None
    if store := layout.store_of(read_properties(config), config):
        return StoreScanner(store, config, shared_files, may_be_empty)
    if is_store:
        return StoreScanner(path, config, shared_files, may_be_empty) if is_empty else None
    raise SetupError(f"Found no model_store for {path}. Give the store, and --config {path}.")


class StoreScanner:
    def __init__(
        self,
        path: Path,
        properties: Path | None,
        shared_files: list[Path],
        may_be_empty: bool = False,
    ) -> None:
        """`shared_files` are files that every model depends on, such as a `--config` file.

        With `may_be_empty`, a config that lists no models loads none, as on TorchServe.
        """
        self._is_single = is_archive(path)
        self._may_be_empty = may_be_empty and not self._is_single
        self._path, self._given_properties, self._shared_files = path, properties, shared_files
        self._renamed: dict[str, str] = {}
        self._cache: dict[Path, tuple[Fingerprint, Archive | SetupError]] = {}
        self._logged: set[str] = set()

    def rename(self, old: str, new: str) -> None:
        """Serve a model under another name. A single archive keeps it even when it is replaced."""
        self._renamed["" if self._is_single else old] = new

    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(
            [*self._paths(), *self._shared_files, *filter(None, [self._properties()])]
        )

    @property
    def store(self) -> Path | None:
        """None for a single archive, since its folder may hold anything."""
        return None if self._is_single else self._store()

    def read_config(self) -> Config:
        path = self._properties()
        return read_properties(path) if path else no_config()

    def scan(self, *, is_complete: bool = False) -> ScanResult:
        """With `is_complete`, it finds every archive, whichever the config loads."""
        paths = self._paths()
        config = self._config(paths)
        loads = self._load_requests(config, paths, is_complete)
        result = ScanResult(requested=len(loads))
        result.is_named_by_config = config.loads_models and not self._is_single
        result.failures += filter(None, map(self._failure_of, loads))
        versions: dict[str, list[RegisteredModel]] = {}
        registered = startup.models_of(config, loads, ANY_MACHINE)
        for line in [] if self._is_single else unmatched_in(config, registered):
            self._warn_once(line)
        for model in registered:
            if model.load.archive:
                name = self._renamed.get("" if self._is_single else model.name, model.name)
                versions.setdefault(name, []).append(model)
        for path in [] if self._is_single else workflows_in(self._store()):
            self._warn_once(f"Leaving out {path.name}. {unsupported_error(path, [workflow(path)])}")
        if not (versions or result.failures or self._may_be_empty):
            if config.lists_models:
                raise SetupError(f"{config.source.name} loads no model. `surehand check` says why.")
            raise SetupError(f"{self._path} holds no model archive.")
        for name, models in sorted(versions.items()):
            self._add(name, models, config, result)
        return result

    def _add(
        self, name: str, models: list[RegisteredModel], config: Config, result: ScanResult
    ) -> None:
        """Add every version of one model."""
        default = startup.default_of(models)
        taken: dict[str, Path] = {}
        for model in (default, *(each for each in models if each is not default)):
            assert model.load.archive
            path = model.load.archive.path
            fingerprint, archive = self._cache[path]
            assert isinstance(archive, Archive)
            if winner := taken.get(model.version):
                self._info_once(f"Passing over {path}, since {winner} has the same version.")
                continue
            taken[model.version] = path
            try:
                classic_settings = (
                    classic_settings_of(model, config) if not archive.is_surehand else None
                )
                for line in unused_by(archive, name) if classic_settings else ():
                    self._warn_once(line)
            except SetupError as error:
                result.failures.append((path.name, error))
                continue
            fingerprint |= fingerprint_of(self._shared_files)
            is_listed = config.lists_models and not archive.is_surehand
            entry = ModelVersion(
                str(path), fingerprint, name, model is default, classic_settings, archive, is_listed
            )
            result.versions[key_of(name, model.version, entry.is_default)] = entry

    def _paths(self) -> list[Path]:
        if self._is_single:
            return [self._path]
        found = archives_at(self._path)
        return [path for path in found if not self._is_other_tarball(path)]

    def _is_other_tarball(self, path: Path) -> bool:
        opened = self._open(path) if path.is_file() and not is_zip(path) else None
        if is_other := isinstance(opened, Archive) and not opened.is_model:
            self._info_once(f"Passing over {path}, which has no {MANIFEST}.")
        return is_other

    def _store(self) -> Path:
        return self._path.parent if self._is_single else layout.store_in(self._path) or self._path

    def _properties(self) -> Path | None:
        if self._given_properties or self._is_single:
            return self._given_properties
        named = os.environ.get("TS_CONFIG_FILE")
        return Path(named) if named else layout.config_for(self._path)

    def _config(self, paths: list[Path]) -> Config:
        """The config.properties to follow. Unless it was given, only classic archives use it."""
        opened = map(self._open, paths)
        if not (
            self._given_properties
            or any(isinstance(each, Archive) and not each.is_surehand for each in opened)
        ):
            return no_config()
        if not (path := self._properties()):
            self._info_once(f"With no {layout.CONFIG_NAME}, TorchServe's defaults hold.")
            return no_config()
        config = read_properties(path)
        self._info_once(f"Using {path}.")
        for line in unused_in(config):
            self._warn_once(line)
        return config

    def _load_requests(
        self, config: Config, paths: list[Path], is_complete: bool
    ) -> list[LoadRequest]:
        """The archives to load, in the config's order or else with the highest version first."""
        store = Store(self._store(), self._open_or_placeholder)
        if self._may_be_empty and is_multi_model():
            return []
        if self._may_be_empty and config.source.path and not (config.lists_models or is_complete):
            self._info_once("Loading no model until one is registered, as the config lists none.")
            return []
        if config.lists_models and not is_complete:
            loads = startup.load_requests(config, store)
            if not self._is_single:
                for path in sorted(set(paths) - set(store.opened)):
                    self._info_once(f"Passing over {path}, which the config does not load.")
                return loads
            for load in loads:
                if load.archive and load.archive.path == self._path:
                    return [load]
        elif config.text("default_service_handler") and not paths:
            paths = [store.path / name for name in store.load_all_names if name != "config"]
        found = sorted(map(store.open, paths), key=lambda a: version_order(a.version), reverse=True)
        return list(map(startup.request_for, found))

    def _failure_of(self, load: LoadRequest) -> tuple[str, SetupError] | None:
        if load.archive:
            _, opened = self._cache[load.archive.path]
            return (load.archive.path.name, opened) if isinstance(opened, SetupError) else None
        url = load.alias if "://" in load.alias else load.url  # An "=" in a URL makes an alias.
        file = quote(url.partition("?")[0].rpartition("/")[2])  # A URL may hold a password.
        if "://" not in url:
            return file, SetupError(f"The config loads {file}, which is not in {self._store()}.")
        remedy = f"Put {file} in {self._store()}, and give load_models its name"
        return file, SetupError(f"surehand fetches no archive from a URL. {remedy}.")

    def _open_or_placeholder(self, path: Path) -> Archive:
        opened = self._open(path) if path == self._path or not self._is_single else None
        if isinstance(opened, Archive):
            return opened
        return Archive(Members(path), damage="it cannot be read")

    def _open(self, path: Path) -> Archive | SetupError:
        """Open an archive only if it has changed, since a .tar.gz has to be read to its end."""
        fingerprint = fingerprint_of([path])
        if path not in self._cache or self._cache[path][0] != fingerprint:
            try:
                self._cache[path] = fingerprint, open_for_serving(path)
            except SetupError as error:
                self._cache[path] = fingerprint, error
            except Exception as error:  # One bad archive must not stop the others.
                cause = getattr(error, "strerror", None) or summarize(error)
                # An empty fingerprint forces a retry, since chmod does not change a fingerprint.
                self._cache[path] = frozenset(), SetupError(f"Cannot read {path}: {cause}.")
        return self._cache[path][1]

    def _info_once(self, line: str) -> None:
        if line not in self._logged:
            self._logged.add(line)
            logger.info("%s", line)

    def _warn_once(self, line: str) -> None:
        if line not in self._logged:
            self._logged.add(line)
            logger.warning("%s", line)


def fingerprint_of(paths: Iterable[Path]) -> Fingerprint:
    """The fingerprint of some paths. For an unpacked archive it covers every file inside."""
    found = set()
    for path in paths:
        for file in path.rglob("*") if holds_a_model(path) else sagemaker.files_in(path) or [path]:
            with suppress(OSError):
                status = file.stat()
                found.add((file, status.st_mtime_ns, status.st_size, status.st_ino))
    return frozenset(found)
