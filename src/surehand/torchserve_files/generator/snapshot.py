"""`model_snapshot`: the one place where a config can set each model's numbers for certain."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surehand.core.errors import SetupError, quote
from surehand.torchserve_files.generator.model_keys import choose_keys
from surehand.torchserve_files.generator.profiles import Target, size
from surehand.torchserve_files.generator.sizing import Choice, share_of
from surehand.torchserve_files.store import ServedArchive


@dataclass(frozen=True)
class SnapshotModel:
    archive: ServedArchive
    keys: dict[str, Choice]

    @property
    def workers(self) -> int:
        return int(self.keys["minWorkers"].value)

    def stated(self) -> dict[str, Choice]:
        """A snapshot has no field for the queue."""
        return {key: choice for key, choice in self.keys.items() if key != "jobQueueSize"}

    def explain(self) -> list[str]:
        archive = self.archive
        shown = [(key, choice) for key, choice in self.stated().items() if key != "maxWorkers"]
        return [
            f"{archive.name} {json.dumps(archive.version)}, {size(archive.size)}:",
            *(f"  {key} {value}: {reason}" for key, (value, reason) in shown),
        ]


def plan_entries(archives: Sequence[ServedArchive], target: Target) -> list[SnapshotModel]:
    sizes = [archive.size for archive in archives]
    entries: dict[tuple[str, str], SnapshotModel] = {}
    for archive in archives:
        if twin := entries.get((archive.name, archive.version)):
            raise SetupError(
                f"{quote(twin.archive.file_name)} and {quote(archive.file_name)} both hold "
                f"{archive.name} {quote(archive.version)}. Take one out of the store."
            )
        share = share_of(target, archive.size, sizes)
        try:
            keys = choose_keys(archive.config, share, archive.size, archive.is_surehand)
        except SetupError as error:
            raise SetupError(f"{quote(archive.file_name)}: {error}") from None
        entries[archive.name, archive.version] = SnapshotModel(archive, keys)
    return list(entries.values())


def snapshot_of(entries: Sequence[SnapshotModel]) -> str:
    models: dict[str, dict[str, Any]] = {}
    for entry in entries:
        archive = entry.archive
        versions = models.setdefault(archive.name, {})
        versions[archive.version] = {
            "defaultVersion": not versions,
            "marName": archive.file_name,
            **{key: choice.value for key, choice in entry.stated().items()},
            **({} if archive.runtime == "python" else {"runtimeType": archive.runtime}),
        }
    snapshot = {"name": "startup.cfg", "modelCount": len(entries), "models": models}
    return json.dumps(snapshot, separators=(",", ":"))
