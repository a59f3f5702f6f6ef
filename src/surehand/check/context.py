"""Loading what the rules look at: the config, the store and the archives that belong together."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.core.model_config import CONFIG_NAMES, FILE_NAME, config_from_document
from surehand.torchserve_files import startup
from surehand.torchserve_files.archive import Archive, open_archive
from surehand.torchserve_files.generator.model_keys import with_torchserve_keys
from surehand.torchserve_files.keys import PROPERTIES
from surehand.torchserve_files.layout import (
    CONFIG_NAME,
    config_for,
    config_in,
    folder_named,
    is_named_like_a_config,
    store_in,
    store_of,
)
from surehand.torchserve_files.location import Location, SourceFile, read_file
from surehand.torchserve_files.members import DamagedArchive, Members, is_code_or_config
from surehand.torchserve_files.model_yaml import ModelYaml, parse_model_yaml
from surehand.torchserve_files.properties import Config, parse_config
from surehand.torchserve_files.secret_files import SMALL_FILE_BYTES
from surehand.torchserve_files.startup import LoadRequest, Machine, RegisteredModel, ResolvedSetting
from surehand.torchserve_files.store import Store, is_archive
from surehand.torchserve_files.unsupported import is_workflow, workflows_in

_FOR_MMS = (
    "This is read as a config of Multi Model Server, so fewer rules apply. TorchServe would "
    "ignore preload_model and default_response_timeout_seconds."
)


@dataclass
class LintContext:
    """Everything that is being checked. Each rule gets it as its second argument."""

    machine: Machine
    config: Config = field(default_factory=lambda: Config(SourceFile(CONFIG_NAME)))
    """The config.properties, or an empty config if there is none."""
    store: Store | None = None
    loose_yaml: ModelYaml | None = None
    """A model-config.yaml that is not inside an archive."""
    archives: list[Archive] = field(default_factory=list)
    workflows: list[Path] = field(default_factory=list)
    loads: list[LoadRequest] = field(default_factory=list)
    models: list[RegisteredModel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be checked, and what was assumed."""


@dataclass
class ContextLoader:
    """Builds the `LintContext` for a path. `--fix` reloads it often, so archives are cached."""

    path: Path
    store_path: Path | None
    machine: Machine
    read: Callable[[Path], bytes] = read_file
    _stores: dict[Path, Store] = field(default_factory=dict)

    def load(self) -> LintContext:
        path, context = self.path, LintContext(self.machine)
        if not path.exists():
            raise SetupError(f"{path} does not exist.")
        if self.store_path and not self.store_path.is_dir():
            raise SetupError(f"--model-store: {self.store_path} is not a folder.")
        if is_archive(path):
            context.archives = [self._store(path.parent).open(path)]
            context.loads = [startup.request_for(context.archives[0])]
        elif is_workflow(path):
            context.workflows = [path]
        elif path.is_dir():
            self._add_folder(context, path)
        elif path.suffix.lower() in (".yaml", ".yml"):
            context.loose_yaml = parse_model_yaml(self.read(path), str(path), path)
        else:
            self._add_config(context, path)
        context.workflows += _workflows_of(context)
        context.loads = context.loads or startup.load_requests(context.config, context.store)
        loaded = [load.archive for load in context.loads if load.archive]
        context.archives = list(dict.fromkeys(loaded + context.archives))
        if context.config.is_for_mms:
            context.notes.append(_FOR_MMS)
        else:
            context.models = startup.models_of(context.config, context.loads, self.machine)
        if context.loose_yaml and context.loose_yaml.fields and not context.config.source.path:
            context.models += [_model_for(context.loose_yaml, context)]
        context.notes += _assumptions(context)
        return context

    def _add_folder(self, context: LintContext, folder: Path) -> None:
        config, store = config_in(folder), self.store_path or store_in(folder)
        if not store and (Store(folder).paths() or workflows_in(folder)):
            store = folder
        if config:
            self._add_config(context, config, store)
        elif store:
            context.store = self._store(store)
            if beside := config_for(folder):
                context.notes.append(f"`serve` would use {beside}. Give that file to check both.")
        if yaml := next(filter(Path.is_file, map(folder.joinpath, CONFIG_NAMES)), None):
            context.loose_yaml = parse_model_yaml(self.read(yaml), str(yaml), yaml)
        context.archives = context.store.archives() if context.store else []
        if not (config or context.archives or context.loose_yaml or _workflows_of(context)):
            raise SetupError(
                f"{folder} holds no {CONFIG_NAME}, no {FILE_NAME} and no model archive."
            )

    def _add_config(self, context: LintContext, path: Path, store: Path | None = None) -> None:
        config = context.config = parse_config(self.read(path), path, substitute=True, trim=False)
        if not (is_named_like_a_config(path) or config.in_effect.keys() & PROPERTIES):
            raise SetupError(f"{path} is not a {CONFIG_NAME}, a {FILE_NAME} or a model archive.")
        if store := store or self.store_path or store_of(config, path):
            context.store = self._store(store)

    def _store(self, path: Path) -> Store:
        return self._stores.setdefault(path, Store(path, _open_archive))


def _open_archive(path: Path) -> Archive:
    """Open an archive, and also read each file that is small enough to be a private key."""

    def keep(name: str, size: int) -> bool:
        return size <= SMALL_FILE_BYTES or is_code_or_config(name, size)

    try:
        return open_archive(path, keep)
    except DamagedArchive as error:
        return Archive(Members(path), damage=error.problem)


def _workflows_of(context: LintContext) -> list[Path]:
    stated, path = context.config.text("workflow_store"), context.config.source.path
    own = folder_named(stated, path) if stated and path else None
    store = own or (context.store.path if context.store else None)
    return workflows_in(store) if store else []


def _model_for(yaml: ModelYaml, context: LintContext) -> RegisteredModel:
    settings = startup.settings_of(context.config, None, yaml, context.machine)
    if "surehand" in yaml.fields:
        with suppress(SetupError):
            packed = with_torchserve_keys(config_from_document(yaml.document, "")).torchserve
            for name, setting in settings.items():
                if not setting.place or setting.value != packed[name]:
                    settings[name] = ResolvedSetting(packed[name], "surehand pack")
    return RegisteredModel(
        yaml.source.name, "", LoadRequest("", "", Location(yaml.source), None), settings
    )


def _assumptions(context: LintContext) -> list[str]:
    config = context.config
    if not config.source.path:
        return [f"With no {CONFIG_NAME} to check, its defaults are assumed."]
    if not config.is_readable:
        return ["The rest is checked once the file can be read."]
    if not context.store:
        return ["No model store was found, so no archive was checked. Add --model-store DIR."]
    if not (config.loads_models or config.is_for_mms):
        return [f"{config.source.name} loads no model by itself, so --models all is assumed."]
    if not all(load.is_local for load in context.loads):
        return ["Archives that a URL or a variable names were not checked."]
    return []
