"""Opening an archive, from `surehand pack` or from plain `torch-model-archiver`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from surehand.adapters.record import RECORD_FILE, Record, parse_record
from surehand.archive.unpacking import extract, members_to_unpack
from surehand.config.manifest import module_of, read_config_file, read_manifest
from surehand.errors import SetupError
from surehand.model_config import ModelConfig, parse_model_config


@dataclass(frozen=True)
class Archive:
    path: Path
    name: str
    version: str
    record: Record
    config: ModelConfig
    is_packed: bool
    """Whether `surehand pack` made it."""

    def unpack(self, folder: Path) -> None:
        extract(self.path, folder)


def read_archive(path: Path) -> Archive:
    """Reads the small files only."""
    members = members_to_unpack(path)
    manifest, packed = read_manifest(members), members.read(RECORD_FILE)
    if packed is not None:
        record = parse_record(packed, str(path))
    elif manifest.handler:
        record = Record(f"{module_of(manifest.handler)}.py", None, ".")
    else:
        raise SetupError(f"{path} names no handler in its manifest. Pack it again.")
    content = read_config_file(members, manifest)
    config = parse_model_config(content, f"{path}: {manifest.config_file}")
    return Archive(path, manifest.name, manifest.version, record, config, packed is not None)
