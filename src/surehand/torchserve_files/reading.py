"""Opening an archive, from `surehand pack` or from plain `torch-model-archiver`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from surehand.adapters.record import ArchiveMetadata
from surehand.core.errors import SetupError, quote
from surehand.core.model_config import ModelConfig, config_from_document, parse_model_config
from surehand.torchserve_files import archives
from surehand.torchserve_files.manifest import module_of, read_config_file, read_manifest
from surehand.torchserve_files.members import Damaged
from surehand.torchserve_files.unpacking import extract, members_to_unpack


@dataclass(frozen=True)
class Archive:
    path: Path
    name: str
    version: str
    record: ArchiveMetadata
    config: ModelConfig
    is_packed: bool
    """Whether `surehand pack` made it."""
    contents: archives.Archive

    @property
    def is_classic(self) -> bool:
        return not self.contents.is_surehand

    def unpack(self, folder: Path) -> None:
        extract(self.contents.members, folder)


def read_archive(path: Path) -> Archive:
    """Reads the small files only."""
    members = members_to_unpack(path)
    contents = archives.archive_of(members)
    if not contents.is_surehand:
        return _classic(contents)
    manifest, packed = read_manifest(members), contents.record
    record = packed or ArchiveMetadata(f"{module_of(manifest.handler)}.py", None, ".")
    content = read_config_file(members, manifest)
    config = parse_model_config(content, f"{path}: {manifest.config_file}")
    return Archive(path, manifest.name, manifest.version, record, config, bool(packed), contents)


def _classic(contents: archives.Archive) -> Archive:
    """Its YAML is TorchServe's and its handler's, but for a `surehand:` section."""
    path, yaml, file = contents.path, contents.yaml, contents.text("configFile")
    if contents.damage:
        raise Damaged(path, contents.damage)
    if file and not yaml:
        raise SetupError(f"{path} has no {quote(file)}. Pack it again.")
    if yaml and not yaml.is_utf8:
        raise SetupError(f"{yaml.source.name} is not UTF-8. Save it so, and pack it again.")
    if yaml and yaml.error:
        raise yaml.error
    section = yaml.document["surehand"] if yaml and "surehand" in yaml.fields else None
    config = config_from_document({"surehand": section}, f"{path}: {file}")
    record = ArchiveMetadata(f"{contents.handler_module}.py", None, ".")
    return Archive(path, contents.name, contents.version, record, config, False, contents)
