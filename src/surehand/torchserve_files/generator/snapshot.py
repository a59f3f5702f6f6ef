"""The `model_snapshot` key, the only place where a config reliably sets each model's numbers."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from surehand.core.errors import SetupError, quote
from surehand.core.model_config import ModelConfig
from surehand.core.settings import normalize_name
from surehand.torchserve_files import defaults
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.generator.model_keys import choose_keys, without_derived_keys
from surehand.torchserve_files.generator.profiles import Target, size
from surehand.torchserve_files.generator.sizing import Choice, share_of
from surehand.torchserve_files.manifest import version_order
from surehand.torchserve_files.members import MANIFEST
from surehand.torchserve_files.store import AMBIGUOUS_ENDINGS, Store, is_unrelated_tarball

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


@dataclass(frozen=True)
class SnapshotModel:
    """What the generator needs to know about a model. It need not be in an archive yet."""

    name: str
    version: str
    file_name: str
    config: ModelConfig
    is_surehand: bool = True
    """Whether the handler is a `surehand.Handler`, and so is sure to answer a whole batch."""
    size: int = 0
    """The unpacked size in bytes."""
    runtime: str = defaults.RUNTIME
    packed_queue: object = None
    """The `jobQueueSize` that `pack` wrote. TorchServe prefers it to the one in any config."""


def read_snapshot_models(store: Store, skip: Collection[Path] = ()) -> list[SnapshotModel]:
    archives = (store.open(path) for path in store.paths() if path not in skip)
    models = [snapshot_model_of(each) for each in archives if not is_unrelated_tarball(each)]
    # A .tgz or .model copy of another archive is passed over, not refused as a duplicate.
    copies = [model for model in models if model.file_name.endswith(AMBIGUOUS_ENDINGS)]
    models = [model for model in models if model not in copies]
    taken = {(model.name, model.version) for model in models}
    models += [model for model in copies if (model.name, model.version) not in taken]
    return in_load_order(models)


def in_load_order(models: Sequence[SnapshotModel]) -> list[SnapshotModel]:
    """Sort by name, with each model's highest version first, which makes that its default."""
    models = sorted(models, key=lambda model: version_order(model.version), reverse=True)
    return sorted(models, key=lambda model: model.name)


def snapshot_model_of(archive: Archive) -> SnapshotModel:
    file_name, node = archive.path.name, archive.manifest.runtime
    if ".." in file_name or "$$" in file_name:
        raise SetupError(f'TorchServe cannot load {quote(file_name)}: rename it without ".." or $.')
    archive.require_manifest()
    runtime = str(node.value) if node and node.value else defaults.RUNTIME
    # In a config, TorchServe would replace $$NAME$$ with that environment variable.
    if not _NAME.fullmatch(archive.name) or "$$" in archive.version + runtime:
        raise SetupError(
            f"{archive.path} has no usable name and version in {MANIFEST}. Pack it again."
        )
    keys = _yaml_keys(archive)
    if archive.is_packed:
        config = without_derived_keys(archive.config)
    elif archive.is_surehand:
        config = archive.config
    elif "surehand" in map(normalize_name, keys):
        config = archive.parse_config()
    else:  # A classic handler's own keys need not follow surehand's rules.
        config = ModelConfig(torchserve=keys)
    return SnapshotModel(
        archive.name,
        archive.version,
        file_name,
        config,
        archive.is_surehand,
        archive.members.total_size,
        runtime,
        packed_queue=keys.get("jobQueueSize") if archive.is_packed else None,
    )


def _yaml_keys(archive: Archive) -> dict[str, Any]:
    if not (yaml := archive.require_yaml()):
        return {}
    if yaml.error:
        raise yaml.error
    if isinstance(yaml.document, dict):
        return yaml.document
    yaml.require_utf8()
    raise SetupError(f'{yaml.source.name} needs "key: value" lines, or TorchServe will not start.')


@dataclass(frozen=True)
class SnapshotEntry:
    """A model, and the numbers chosen for it."""

    model: SnapshotModel
    keys: dict[str, Choice]

    @property
    def workers(self) -> int:
        return int(self.keys["minWorkers"].value)

    def stated(self) -> dict[str, Choice]:
        """The keys to write in the snapshot, which has no field for the queue size."""
        return {key: choice for key, choice in self.keys.items() if key != "jobQueueSize"}

    def explain(self) -> list[str]:
        model = self.model
        shown = [(key, choice) for key, choice in self.stated().items() if key != "maxWorkers"]
        return [
            f"{model.name} {json.dumps(model.version)}, {size(model.size)}:",
            *(f"  {key} {value}: {reason}" for key, (value, reason) in shown),
        ]


def plan_entries(models: Sequence[SnapshotModel], target: Target) -> list[SnapshotEntry]:
    sizes = [model.size for model in models]
    entries: dict[tuple[str, str], SnapshotEntry] = {}
    for model in models:
        if twin := entries.get((model.name, model.version)):
            raise SetupError(
                f"{quote(twin.model.file_name)} and {quote(model.file_name)} both hold "
                f"{model.name} {quote(model.version)}. Take one out of the store."
            )
        share = share_of(target, model.size, sizes)
        try:
            keys = choose_keys(model.config, share, model.size, model.is_surehand)
        except SetupError as error:
            raise SetupError(f"{quote(model.file_name)}: {error}") from None
        entries[model.name, model.version] = SnapshotEntry(model, keys)
    return list(entries.values())


def snapshot_of(entries: Sequence[SnapshotEntry]) -> str:
    table: dict[str, dict[str, Any]] = {}
    for entry in entries:
        model = entry.model
        versions = table.setdefault(model.name, {})
        versions[model.version] = {
            "defaultVersion": not versions,
            "marName": model.file_name,
            **{key: choice.value for key, choice in entry.stated().items()},
            **({} if model.runtime == defaults.RUNTIME else {"runtimeType": model.runtime}),
        }
    snapshot = {"name": "startup.cfg", "modelCount": len(entries), "models": table}
    return json.dumps(snapshot, separators=(",", ":"))
