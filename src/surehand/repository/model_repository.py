"""The models that `surehand serve` was asked to serve, as their files stand now."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.core.model_config import CONFIG_NAMES, ModelConfig, read_model_config
from surehand.repository import storage
from surehand.repository.dependencies import dependencies_of
from surehand.repository.registering import (
    ArchiveNotFound,
    RegisterRequest,
    WorkerRange,
    version_to_register,
)
from surehand.repository.scanner import (
    Fingerprint,
    ModelVersion,
    ScanResult,
    fingerprint_of,
    scanner_for,
)
from surehand.repository.sources import (
    ModelSource,
    check_name,
    check_revision,
    from_archive,
    open_source,
)
from surehand.torchserve_files.layout import is_a_config
from surehand.torchserve_files.unpacking import write_error


@dataclass(frozen=True)
class RepositoryOptions:
    source: str
    """A handler file, model folder, Hugging Face id, archive, store, config.properties or URL."""
    model_dir: str | None = None
    name: str | None = None
    """The name to serve under. It applies only when there is one model."""
    config_file: Path | None = None
    """A model-config.yaml or a config.properties."""
    overrides: ModelConfig = field(default_factory=ModelConfig)
    """The settings from flags and environment variables. They win over every file."""
    assignments: Sequence[str] = ()
    """The `--set` flags as typed. They can decide which ready-made handler is used."""
    watch: bool = False
    for_torchserve: bool = False
    """Whether the models will run on TorchServe, to which surehand gives no classic archive."""
    revision: str | None = None
    untrusted: bool = False
    """Whether to treat the model's folder like one from the Hub."""
    may_be_empty: bool = False
    """Whether a store may start with no model, because models can be registered later."""


class ModelRepository:
    """Finds the model versions at a SOURCE, and opens them for a server to load.

    A server starts with `open_all`. To load a model later, pick it from `versions`, which looks at
    the files again, and pass it to `open`. The watcher does so whenever `fingerprint` changes.
    """

    def __init__(self, options: RepositoryOptions, scratch: Path) -> None:
        self._options = options = _downloaded(options, scratch)
        self._scratch = scratch
        file = options.config_file
        properties = file if file and is_a_config(file) else None
        self._yaml = None if properties else file
        self._shared_files = [self._yaml] if self._yaml else []
        path = Path(options.source).expanduser()
        if options.untrusted and properties:
            raise SetupError(
                f"--config {properties} goes with archives, and --untrusted runs none."
            )
        self._scanner = (
            None
            if options.untrusted
            else scanner_for(path, properties, self._shared_files, options.may_be_empty)
        )
        self._loose_model: ModelSource | None = None
        """The one model, when SOURCE is a handler or a model folder and so there is no scanner."""
        self._code: set[Path] = set()
        self._code_fingerprint: Fingerprint | None = None

    def open_all(self) -> dict[ModelVersion, ModelSource]:
        """Open every version. One that fails is logged and left out, unless it is the only one."""
        name = self._options.name
        if not self._scanner:
            source = self._open(ModelVersion(self._options.source, frozenset()))
            self._loose_model = source = replace(source, name=check_name(name or source.name))
            version = self.versions()[source.key]
            return {version: replace(source, fingerprint=version.contents)}
        scan = self._scanner.scan()
        if scan.requested == 1:
            if scan.failures:
                raise scan.failures[0][1]
            (own,) = scan.versions
            self._scanner.rename(own, name if name and not scan.is_named_by_config else own)
            scan = self._scanner.scan()
        if name and name not in scan.versions:
            whose = "the config's" if scan.is_named_by_config else "their own"
            logger.warning("Not using --name. Models keep %s: %s.", whose, ", ".join(scan.versions))
        _log_failures(scan)
        opened = {}
        for key, version in scan.versions.items():
            try:
                opened[version] = self.open(version)
            except SetupError as error:
                if scan.requested == 1:
                    raise
                logger.error("Leaving out %s. %s", key, error)
        if not opened and (scan.requested or not self._options.may_be_empty):
            raise SetupError(
                f"No archive in {self._options.source} can be served. The causes are above."
            )
        # A version waits for its first request only if another answers for the model.
        answered = {source.name for source in opened.values() if source.is_default}
        return {
            version: source if source.name in answered else replace(source, is_listed=True)
            for version, source in opened.items()
        }

    def versions(self) -> dict[str, ModelVersion]:
        """The versions that can be served now, by `ModelSource.key`. Call `open_all` first."""
        if self._scanner:
            scan = self._scanner.scan()
            _log_failures(scan)
            return scan.versions
        assert self._loose_model
        version = ModelVersion(self._options.source, self.fingerprint(), self._loose_model.name)
        return {self._loose_model.key: version}

    def open(self, version: ModelVersion) -> ModelSource:
        name = check_name(version.name)
        return replace(
            self._open(version),
            name=name,
            is_default=version.is_default,
            is_listed=version.is_listed,
            fingerprint=version.contents,
        )

    def every_version(self) -> list[ModelVersion]:
        """Like `versions`, with the models in the store that the config does not load."""
        loaded = list(self.versions().values())
        others = self._scanner.scan(is_complete=True).versions.values() if self._scanner else ()
        names = {version.name for version in loaded}
        return [*loaded, *(version for version in others if version.name not in names)]

    def open_registered(self, request: RegisterRequest) -> tuple[ModelSource, WorkerRange]:
        """Open the archive that a call of the management API names."""
        store = self._scanner.store if self._scanner else None
        if not (self._scanner and store):
            raise ArchiveNotFound("Model store has not been configured.")
        config = self._scanner.read_config()
        with self._new_folder() as folder:
            version, workers = version_to_register(request, store, config, folder)
            source = replace(self._open_in(folder, version), name=check_name(version.name))
        if not source.classic and request.batch_size > 0:
            batch_size = {"max_batch_size": request.batch_size}
            source = replace(source, config=source.config.with_settings(batch_size))
        return source, workers

    def fingerprint(self) -> Fingerprint:
        """A value that changes when any model's files do. It is cheap enough to poll."""
        if self._scanner:
            return self._scanner.fingerprint()
        return fingerprint_of([*self._watched_files(), *self._shared_files])

    def _open(self, version: ModelVersion) -> ModelSource:
        with self._new_folder() as folder:
            return self._with_pinned_code(self._open_in(folder, version))

    @contextmanager
    def _new_folder(self) -> Iterator[Path]:
        """A version's private folder, which is removed if the version cannot be opened."""
        try:
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
        except OSError as error:
            raise write_error(f"make a folder in {self._scratch}", self._scratch, error) from None
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _open_in(self, folder: Path, version: ModelVersion) -> ModelSource:
        options = self._options
        if not version.archive:
            source = open_source(
                version.source,
                options.model_dir,
                self._yaml,
                options.assignments,
                folder,
                options.revision,
                options.untrusted,
            )
            return replace(source, config=source.config.overridden_by(options.overrides))
        if options.model_dir:
            raise SetupError(
                f"--model-dir goes with a handler file, and {options.source} is not one."
            )
        config = read_model_config(self._yaml) if self._yaml else ModelConfig()
        config = config.overridden_by(options.overrides)
        source = from_archive(version.archive, config, folder, version.classic_settings)
        if options.for_torchserve:
            source.refuse_classic("--server torchserve", "Run torchserve itself, or leave that out")
        return source

    def _with_pinned_code(self, source: ModelSource) -> ModelSource:
        """Keep a copy of watched code, so that a restarted worker runs its own version of it."""
        if source.archive or not self._options.watch:
            return source
        files = dependencies_of(source.handler.path, source.model_dir).code
        pinned = {path: path.read_bytes() for path in files}
        return replace(source, handler=replace(source.handler, pinned=pinned))

    def _watched_files(self) -> list[Path]:
        """The files whose change makes a new version of a model that is in no archive."""
        source = self._loose_model
        if not source or not self._options.watch:
            return []
        handler = source.handler.path
        if handler.is_relative_to(source.scratch):  # A ready-made handler has no code to watch.
            # `model_dir` may be a folder of links, which is removed with its version.
            folder = Path(self._options.source).expanduser()
            return [path for path in folder.glob("[!.]*") if path.suffix != ".log"]
        fingerprint = fingerprint_of([handler.parent, *self._code])
        if fingerprint != self._code_fingerprint:
            self._code_fingerprint = fingerprint
            with suppress(SetupError, OSError):  # `open` reports the error.
                self._code = dependencies_of(handler, source.model_dir).code
        return [handler, *self._code, *(handler.with_name(name) for name in CONFIG_NAMES)]


def _downloaded(options: RepositoryOptions, scratch: Path) -> RepositoryOptions:
    """The options with a path in place of each URL, so that no reload downloads it again."""
    check_revision(options.source, options.model_dir, options.revision)
    if options.watch and storage.is_url(options.source):
        raise SetupError(
            "--watch cannot see changes at a URL. Leave it out, or keep a folder in step with the "
            "URL and serve that."
        )
    source = storage.local_path(options.source, scratch)
    model_dir = options.model_dir and storage.local_path(options.model_dir, scratch)
    return replace(options, source=source, model_dir=model_dir)


def _log_failures(scan: ScanResult) -> None:
    for file, error in scan.failures:
        logger.error("Leaving out %s. %s", file, error)
