"""What TorchServe does with its files: which models it loads, and with which settings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from surehand.torchserve_files import defaults
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.keys import INT, MODEL_NUMBERS
from surehand.torchserve_files.location import Location, Node
from surehand.torchserve_files.model_yaml import ModelYaml
from surehand.torchserve_files.properties import VARIABLE, Config
from surehand.torchserve_files.store import Store

_URL = re.compile(r"(?i)(file?|https?)://")
_SERVER_DEFAULTS = {
    "minWorkers": "default_workers_per_model",
    "maxWorkers": "default_workers_per_model",
    "responseTimeout": "default_response_timeout",
    "startupTimeout": "default_startup_timeout",
    "jobQueueSize": "job_queue_size",
}
SETTINGS = (*MODEL_NUMBERS, "jobQueueSize")


@dataclass(frozen=True)
class Machine:
    cores: int
    gpus: int
    memory: int


@dataclass(frozen=True)
class ResolvedSetting:
    """The value that a model gets for one setting, and where that value comes from."""

    value: int | str
    """A number, or the text of a `$$VARIABLE$$` that has not been substituted."""
    origin: str
    place: Location | None = None
    """Where the value was written. It is None for a default."""
    is_server_wide: bool = False
    overrides: tuple[ResolvedSetting, ...] = ()
    """The values written elsewhere for the same setting, which lose to this one."""

    @property
    def number(self) -> int:
        return self.value if isinstance(self.value, int) else 1


@dataclass(frozen=True)
class LoadRequest:
    """One archive that the config asks TorchServe to load."""

    url: str
    alias: str
    place: Location
    archive: Archive | None
    in_snapshot: Node | None = None
    written_version: str = ""

    @property
    def is_local(self) -> bool:
        return not _URL.match(self.url) and not VARIABLE.search(self.url)

    @property
    def name(self) -> str:
        """The model's name, or "" if there is neither an alias nor an archive to read it from."""
        return self.alias or (self.archive.name if self.archive else "")


@dataclass(frozen=True)
class RegisteredModel:
    """One model version as TorchServe would register it."""

    name: str
    version: str
    load: LoadRequest
    settings: dict[str, ResolvedSetting] = field(default_factory=dict)

    @property
    def is_surehand(self) -> bool:
        return bool(self.load.archive and self.load.archive.is_surehand)


def versions_in(models: Node | None) -> Iterator[tuple[str, str, Node]]:
    """The name, version and settings of each entry in `{"NAME": {"VERSION": {...}}}`."""
    for name, versions in models.fields.items() if models else ():
        for version, node in versions.fields.items():
            if isinstance(node.value, dict):
                yield name, version, node


def snapshot_models(config: Config) -> Node | None:
    root = config.root("model_snapshot")
    return root.fields.get("models") if root else None


def json_number(node: Node | None) -> int | str | None:
    """Read a number as Gson's `getAsInt` does, which reads both "8" and 8.5 as 8."""
    value = node.value if node else None
    if isinstance(value, float) and abs(value) < 2**31:
        return int(value)
    return _number(str(value)) if isinstance(value, (int, str)) else None


def _number(text: str) -> int | str | None:
    return int(text) if INT.accepts(text) else text if VARIABLE.search(text) else None


def load_requests(config: Config, store: Store | None) -> list[LoadRequest]:
    """The archives that the config loads. If it names none, `--models all` is assumed."""
    if not config.is_readable:
        return []
    if "model_snapshot" in config.in_effect:
        return [
            LoadRequest(
                file.value,
                name,
                file.place,
                store.find(file.value) if store else None,
                node,
                version,
            )
            for name, version, node in versions_in(snapshot_models(config))
            if (file := node.fields.get("marName")) and isinstance(file.value, str)
        ]
    entry = config.in_effect.get("load_models")
    if not entry or not entry.value:
        return list(map(request_for, _every_archive(store))) if store else []
    if entry.value.lower() == "all":
        return (
            [LoadRequest(name, "", entry.place, store.find(name)) for name in store.load_all_names]
            if store
            else []
        )
    loads = []
    for item in re.finditer(r"(?:([^,=]*)=)?([^,]+)", entry.value):
        archive = store.find(item[2]) if store and not _URL.match(item[2]) else None
        loads.append(LoadRequest(item[2], item[1] or "", entry.locate(*item.span(2)), archive))
    return loads


def _every_archive(store: Store) -> list[Archive]:
    """The store's archives, and any other file that `--models all` would fail on."""
    paths = (store.path / name for name in store.load_all_names)
    tried = [store.open(path) for path in paths if path.is_file()]
    return sorted({*tried, *store.archives()}, key=lambda archive: archive.path)


def request_for(archive: Archive) -> LoadRequest:
    return LoadRequest(archive.path.name, "", archive.place, archive)


def models_of(config: Config, loads: list[LoadRequest], machine: Machine) -> list[RegisteredModel]:
    root = config.root("model_snapshot")
    count = json_number(root.fields.get("modelCount")) if root else 1
    if count is None or (isinstance(count, int) and count <= 0):
        return []
    entries = {(name, version): node for name, version, node in versions_in(config.root("models"))}
    models = []
    for load in loads:
        archive, yaml = load.archive, load.archive.yaml if load.archive else None
        if load.in_snapshot and not (archive and archive.damage):
            version = archive.version if archive else load.written_version
            settings = _snapshot_settings(config, load.in_snapshot, yaml)
            models.append(RegisteredModel(load.name, version, load, settings))
        elif archive and not archive.damage:
            entry = entries.get((load.name, archive.version))
            settings = settings_of(config, entry, yaml, machine)
            models.append(RegisteredModel(load.name, archive.version, load, settings))
    return models


def default_of(versions: list[RegisteredModel]) -> RegisteredModel:
    """The default version: the last that a snapshot marks, or else the first to be registered."""
    marks = (each.load.in_snapshot.fields if each.load.in_snapshot else {} for each in versions)
    values = (getattr(fields.get("defaultVersion"), "value", "") for fields in marks)
    marked = [each for each, value in zip(versions, values) if str(value).lower() == "true"]
    return marked[-1] if marked else versions[0]


def settings_of(
    config: Config, entry: Node | None, yaml: ModelYaml | None, machine: Machine
) -> dict[str, ResolvedSetting]:
    """The settings of a model outside any snapshot. `entry` is its part of the `models` key."""
    from_yaml = _from_yaml(yaml)
    if yaml and yaml.root:
        from_yaml = _timeouts(f"the default once there is a {_file_name(yaml)}") | from_yaml
    from_models = {k: v for k, v in _from_json(entry, "models").items() if v.number > 0}
    allowed = _number(config.text("number_of_gpu"))
    gpus = min(machine.gpus, allowed) if isinstance(allowed, int) else machine.gpus
    each = ResolvedSetting(gpus or machine.cores, f"one for each {'GPU' if gpus else 'CPU'}")
    last = dict.fromkeys(("minWorkers", "maxWorkers"), each)
    return _first_of(from_yaml, from_models, _from_server(config), last)


def _snapshot_settings(
    config: Config, entry: Node, yaml: ModelYaml | None
) -> dict[str, ResolvedSetting]:
    stated = _timeouts("the default with a model_snapshot") | _from_json(entry, "model_snapshot")
    missing = dict.fromkeys(("minWorkers", "maxWorkers"), ResolvedSetting(0, "not given"))
    return _first_of(stated, _from_yaml(yaml), _from_server(config), missing)


def _timeouts(origin: str) -> dict[str, ResolvedSetting]:
    """The default timeouts. A YAML file or a snapshot imposes them over the server-wide ones."""
    names = ("responseTimeout", "startupTimeout")
    return {name: ResolvedSetting(defaults.MODEL_SETTINGS[name], origin) for name in names}


def _first_of(*layers: Mapping[str, ResolvedSetting]) -> dict[str, ResolvedSetting]:
    last = {
        name: ResolvedSetting(value, "the default")
        for name, value in defaults.MODEL_SETTINGS.items()
    }
    settings = {}
    for name in SETTINGS:
        first, *rest = (layer[name] for layer in (*layers, last) if name in layer)
        settings[name] = replace(first, overrides=tuple(each for each in rest if each.place))
    return settings


def _from_json(entry: Node | None, origin: str) -> dict[str, ResolvedSetting]:
    return {
        name: ResolvedSetting(value, origin, node.key)
        for name, node in (entry.fields.items() if entry else ())
        if name in MODEL_NUMBERS and (value := json_number(node)) is not None
    }


def _from_yaml(yaml: ModelYaml | None) -> dict[str, ResolvedSetting]:
    settings = {}
    for name, node in yaml.fields.items() if yaml else ():
        if yaml and name in SETTINGS and type(node.value) is int and abs(node.value) < 2**31:
            value = max(1, node.value) if name in ("minWorkers", "batchSize") else node.value
            if value > 0:
                settings[name] = ResolvedSetting(value, _file_name(yaml), node.key)
    least, most = settings.pop("minWorkers", None), settings.pop("maxWorkers", None)
    if least and most and least.number <= most.number:
        settings.update(minWorkers=least, maxWorkers=most)
    return settings


def _from_server(config: Config) -> dict[str, ResolvedSetting]:
    settings = {}
    for name, key in _SERVER_DEFAULTS.items():
        entry = config.in_effect.get(key)
        value = _number(entry.value) if entry else None
        if entry and value is not None and (value or not name.endswith("Workers")):
            settings[name] = ResolvedSetting(value, entry.key.text, entry.key, is_server_wide=True)
    if config.is_on("debug"):
        settings.update(dict.fromkeys(("minWorkers", "maxWorkers"), ResolvedSetting(1, "debug")))
    return settings


def _file_name(yaml: ModelYaml) -> str:
    return yaml.source.name.rpartition("/")[2]
