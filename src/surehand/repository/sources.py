"""Opening one model: from a SOURCE to its handler, model folder and config."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from threading import Event

from surehand.core.engine.discovery import HandlerFile
from surehand.core.errors import SetupError, quote
from surehand.core.logs import logger
from surehand.core.model_config import ModelConfig, read_model_config
from surehand.models import catalog
from surehand.models.huggingface.tasks import is_for_entailment
from surehand.repository import hub, storage
from surehand.repository.classic_settings import (
    ClassicSettings,
    default_classic_settings,
    unsupported_error,
)
from surehand.repository.dependencies import dependencies_of
from surehand.repository.folders import real_folder
from surehand.repository.model_folder import ModelFolder, open_folder
from surehand.torchserve_files import defaults, sagemaker
from surehand.torchserve_files.archive import Archive, open_for_serving
from surehand.torchserve_files.generator.model_keys import without_derived_keys
from surehand.torchserve_files.layout import store_in
from surehand.torchserve_files.registration import Registration
from surehand.torchserve_files.store import Store, is_archive, is_unpacked_archive
from surehand.torchserve_files.unpacking import is_inside, is_zip
from surehand.torchserve_files.unsupported import is_workflow, workflow

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


@dataclass(frozen=True)
class ModelSource:
    """Everything that a worker needs to load one version of one model."""

    name: str
    handler: HandlerFile
    model_dir: Path
    config: ModelConfig
    scratch: Path
    """A private folder, which must outlive any use of the model."""
    archive: Archive | None = None
    """The archive that the files come from, if any. They exist on disk only after `unpack`."""
    classic: Registration | None = None
    """The registration of a classic handler, whose model folder is `root`. Otherwise None."""
    is_default: bool = True
    """Whether this version is to answer requests that name no version, once it is served."""
    is_listed: bool = False
    """Whether it loads at the start even if it is not the default, as when a config lists it."""
    fingerprint: object = None
    """What a scan found for it, or None if no scan did. It differs once the files have changed."""
    hub_commits: Mapping[str, str] = field(default_factory=dict)
    """The commit of each Hub repository that the model's files come from, by its id."""

    @property
    def version(self) -> str:
        return self.archive.version if self.archive else defaults.MODEL_VERSION

    @property
    def key(self) -> str:
        """A key that is unique on one server: the name, or "name/version" if not the default."""
        return key_of(self.name, self.version, self.is_default)

    @property
    def root(self) -> Path:
        return self.scratch / "archive"

    @cached_property
    def device_ids(self) -> tuple[int, ...]:
        """The GPUs that TorchServe's `deviceIds` key keeps the model's workers to."""
        ids = self.config.torchserve.get("deviceIds")
        if self.classic and self.archive:
            yaml = self.archive.yaml
            ids = yaml.document["deviceIds"] if yaml and "deviceIds" in yaml.fields else None
        if isinstance(ids, list) and all(type(each) is int and each >= 0 for each in ids):
            return tuple(ids)
        if ids is not None:
            logger.warning("Not using deviceIds of %s: write a list such as [0, 2].", self.name)
        return ()

    def unpack(self, cancelled: Event | None = None) -> None:
        if self.archive:
            self.archive.unpack(self.root, cancelled)

    def refuse_classic(self, command: str, remedy: str) -> None:
        if self.archive and self.classic:
            host = "SageMaker" if self.archive.is_sagemaker else "TorchServe"
            raise SetupError(
                f"The handler in {self.archive.path} was written for {host}, and {command} "
                f"needs a surehand.Handler. {remedy}."
            )


def key_of(name: str, version: str, is_default: bool) -> str:
    return name if is_default else f"{name}/{version}"


def check_name(name: str, what: str = "name") -> str:
    if not _NAME.fullmatch(name):
        raise SetupError(
            f"{quote(name)} cannot be a model's {what}: use up to 100 letters, digits, dots, "
            "dashes and underscores, starting with a letter or digit."
        )
    return name


def check_revision(text: str, model_dir: str | None, revision: str | None) -> None:
    model = model_dir or text
    if revision is not None and not hub.could_be_id(model):
        shown = "a URL" if storage.is_url(model) else model
        raise SetupError(f"--revision goes with a Hugging Face id, and {shown} is not one.")


def open_source(
    text: str,
    model_dir: str | None,
    config_file: Path | None,
    assignments: Sequence[str],
    scratch: Path,
    revision: str | None = None,
    untrusted: bool = False,
) -> ModelSource:
    """Open the one model at `text`, downloading it if it is a Hub id or a URL.

    `assignments` are validated and can decide which handler is used, but the caller applies them.
    `untrusted` treats the model's folder like one from the Hub.
    """
    ModelConfig().with_assignments(assignments)  # A typo should not wait for a download.
    config = read_model_config(config_file) if config_file else None
    check_revision(text, model_dir, revision)
    text = storage.local_path(text, scratch)
    file, colon, class_name = text.rpartition(".py:")
    path = Path(f"{file}.py" if colon else text).expanduser()
    if hub.could_be_id(text) or (untrusted and not model_dir):
        handler = archive = None
    elif _is_project(path):
        handler = HandlerFile(path / "handler.py", None)
    elif path.is_file() and path.suffix == ".py":
        handler = HandlerFile(path, class_name if colon else None)
    else:
        handler, archive = None, _archive_at(path)
    open_model = partial(open_folder, scratch=scratch, revision=revision, untrusted=untrusted)
    if handler:
        source = _from_file(handler, model_dir, open_model, config, assignments, scratch)
        return replace(source, name=_name_of(path)) if path.is_dir() else source
    if model_dir and (path.exists() or hub.could_be_id(text)):
        raise SetupError(f"--model-dir goes with a handler file, and {text} is not one.")
    if archive:
        return from_archive(open_for_serving(archive), config, scratch)
    folder = open_model(
        text, options=(config or ModelConfig()).with_assignments(assignments).options
    )
    return _from_model(text, folder, config, assignments, scratch)


def _is_project(folder: Path) -> bool:
    """Whether the folder has a handler.py to serve. A Hub model may have one for another server."""
    file = folder / "handler.py"
    if not file.is_file() or is_unpacked_archive(folder):
        return False
    return b"surehand" in file.read_bytes() or not (folder / "config.json").exists()


def _from_file(
    handler: HandlerFile,
    model_dir: str | None,
    open_model: Callable[..., ModelFolder],
    config: ModelConfig | None,
    assignments: Sequence[str],
    scratch: Path,
) -> ModelSource:
    home = ModelFolder(real_folder(handler.path.parent, scratch), str(handler.path.parent))
    handler = replace(handler, path=home.path / handler.path.name)
    name = _name_of(home.path if handler.path.stem == "handler" else Path(handler.path.stem))
    config = config or home.own_config()
    options = config.with_assignments(assignments).options
    folder = open_model(model_dir, options=options) if model_dir else home
    if folder.is_untrusted:  # What the user's own code opens is the user's decision.
        names = dependencies_of(handler.path, folder.path).names
        folder.check_may_load((e for e in catalog.CATALOG if e.class_name in names), options)
    folder = folder.with_bases(scratch, required=False)  # The handler may know where they are.
    return ModelSource(name, handler, folder.path, config, scratch, hub_commits=folder.hub_commits)


def _from_model(
    text: str,
    folder: ModelFolder,
    config: ModelConfig | None,
    assignments: Sequence[str],
    scratch: Path,
) -> ModelSource:
    name = _name_of(folder.path if hub.could_be_id(text) else Path(text))
    config = config or folder.own_config()
    options = config.with_assignments(assignments).options
    folder = folder.with_bases(scratch, required=True)
    entry = _ready_made_for(folder, options)
    folder.check_may_load([entry], options)
    entry.check_installed()
    if entry.class_name == "TextClassifier" and is_for_entailment(folder.path):
        flag = "--set handler.task=zero-shot-classification"
        logger.info("This model judges pairs of texts. For labels of your own, add %s.", flag)
    file = scratch / "ready-made" / "ready_made.py"
    file.parent.mkdir()
    file.write_text(f"from surehand import {entry.class_name}\n")
    handler = HandlerFile(file, entry.class_name)
    return ModelSource(name, handler, folder.path, config, scratch, hub_commits=folder.hub_commits)


def _ready_made_for(folder: ModelFolder, options: Mapping[str, object]) -> catalog.CatalogEntry:
    for snapshot in folder.snapshots:
        if snapshot.only_runtime:
            raise SetupError(
                f"{snapshot.model_id} has weights only for {snapshot.only_runtime}, which surehand "
                "does not run. Give a repository that has them as safetensors or ONNX."
            )
    path, title = folder.path, folder.title
    has_code = folder.is_untrusted and (_is_project(path) or is_archive(path) or archives_at(path))
    if has_code:
        logger.warning("Not running the handler or archive in %s, which is not trusted.", title)
    try:
        return catalog.choose(path, title, options)
    except SetupError:
        if not has_code or (path / "config.json").exists():
            raise
        raise SetupError(
            f"{title} needs its own code, and surehand runs no handler or archive from the Hub. "
            "If you trust it, serve a copy of the folder, without --untrusted."
        ) from None


def from_archive(
    archive: Archive,
    config: ModelConfig | None,
    scratch: Path,
    classic_settings: ClassicSettings | None = None,
) -> ModelSource:
    """Without `classic_settings`, a classic archive runs as if there were no config.properties."""
    root = scratch / "archive"
    metadata = archive.metadata
    if not (is_inside(metadata.handler_file) and is_inside(metadata.model_dir)):
        raise SetupError(f"{archive.path} names a handler or model outside itself. Pack it again.")
    own = without_derived_keys(archive.config) if archive.is_packed else archive.config
    config = own.overridden_by(config) if config else own
    classic = None
    if not archive.is_surehand:
        if unused := [*config.options, *(config.torchserve.keys() - {"minWorkers", "maxWorkers"})]:
            message = "Not using %s: a classic handler reads the YAML in its archive."
            logger.warning(message, ", ".join(sorted(map(str, unused))))
        classic, config = (classic_settings or default_classic_settings(archive)).overridden_by(
            config
        )
    handler, model_dir = metadata.handler(root), root / metadata.model_dir
    source = ModelSource(archive.name, handler, model_dir, config, scratch, archive, classic)
    return replace(source, hub_commits=metadata.hub_commits)


def _archive_at(path: Path) -> Path | None:
    """The archive at `path`, or the only one in the store or `pack` folder at `path`."""
    if sagemaker.is_model_folder(path) and has_ready_made_handler(path):
        return None  # Only `serve` can run the script. The other commands take the model itself.
    if is_archive(path):
        return path.absolute()
    if is_workflow(path):
        raise unsupported_error(path, [workflow(path)])
    if path.is_file():
        raise SetupError(
            f"{path} is not a handler (.py) or an archive (.mar, .tar.gz). "
            "For a model, give its folder."
        )
    archives = archives_at(path)
    if len(archives) > 1:
        raise SetupError(f"{path} holds {len(archives)} archives. Name one, such as {archives[0]}.")
    return archives[0].absolute() if archives else None


def holds_its_own_model(folder: Path) -> bool:
    """Whether the folder is a project or a model. If so it is not a store, whatever it holds."""
    return _is_project(folder) or (folder / "config.json").exists()


def archives_at(folder: Path) -> list[Path]:
    """The archives in a store, or in a folder that holds a store, as the one from `pack` does."""
    if holds_its_own_model(folder):
        return []
    store = store_in(folder)
    paths = Store(folder).paths() + (Store(store).paths() if store else [])
    found = sorted(path for path in paths if path != store)
    if found and not store and not any(path.is_dir() or is_zip(path) for path in found):
        # A model's folder may have a .tar.gz among its files.
        return [] if has_ready_made_handler(folder) else found
    return found


def has_ready_made_handler(folder: Path) -> bool:
    with suppress(SetupError):
        return bool(catalog.choose(folder, str(folder)))
    return False


def _name_of(path: Path) -> str:
    name = path.name if path.name not in ("", "..") else path.resolve().name
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).lstrip("_.-")[:100] or "model"
