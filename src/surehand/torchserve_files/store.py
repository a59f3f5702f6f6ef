"""The archives in a model store, in each format that TorchServe loads, without unpacking them."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from surehand.adapters.record import METADATA_FILE
from surehand.core.errors import SetupError, quote
from surehand.core.model_config import ModelConfig, compose_yaml, parse_model_config, yaml_errors
from surehand.core.settings import normalize_name
from surehand.torchserve_files.generator.model_keys import without_derived_keys
from surehand.torchserve_files.manifest import read_config_file, read_manifest, version_order
from surehand.torchserve_files.members import MANIFEST, holds_a_model, read_members

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


@dataclass(frozen=True)
class ServedArchive:
    name: str
    version: str
    file_name: str
    config: ModelConfig
    is_surehand: bool = True
    """Whether its handler is known to be surehand's, and so to answer a whole batch."""
    size: int = 0
    """Unpacked, in bytes."""
    runtime: str = "python"
    packed_queue: object = None
    """The `jobQueueSize` that `pack` wrote, which TorchServe takes over any config's."""


def find_store(folder: Path) -> Path:
    """The folder itself, or the store in the one that `pack` wrote."""
    for store in (folder / "model-store", folder):
        if store.is_dir() and any(map(_is_archive, store.iterdir())):
            return store
    raise SetupError(
        f"{folder} is not a folder of archives (.mar, .tar.gz, or folders with {MANIFEST})."
    )


def read_store(store: Path, skip: Collection[Path] = ()) -> list[ServedArchive]:
    """By name, and the highest version of each first."""
    paths = [path for path in sorted(store.iterdir()) if path not in skip and _is_archive(path)]
    archives = sorted(
        map(read_served, paths), key=lambda archive: version_order(archive.version), reverse=True
    )
    return sorted(archives, key=lambda archive: archive.name)


def _is_archive(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    return holds_a_model(path) if path.is_dir() else path.name.endswith((".mar", ".tar.gz"))


def read_served(path: Path) -> ServedArchive:
    if ".." in path.name or "$$" in path.name:
        raise SetupError(f'TorchServe cannot load {quote(path.name)}: rename it without ".." or $.')
    members = read_members(path)
    name, version, _, runtime, config_file = manifest = read_manifest(members)
    # In a config, TorchServe would replace $$NAME$$ with that environment variable.
    if not _NAME.fullmatch(name) or "$$" in version + runtime:
        raise SetupError(f"{path} has no usable name and version in {MANIFEST}. Pack it again.")
    content, origin = read_config_file(members, manifest), f"{path}: {config_file}"
    document = _parse_yaml(content, origin)
    is_packed = METADATA_FILE in members.sizes
    if is_packed:
        config = without_derived_keys(parse_model_config(content, origin))
    elif "surehand" in map(normalize_name, document):
        config = parse_model_config(content, origin)
    else:  # Another handler's own keys need not follow surehand's rules.
        config = ModelConfig(torchserve=document)
    size, queue = members.total_size, document.get("jobQueueSize") if is_packed else None
    return ServedArchive(name, version, path.name, config, is_packed, size, runtime, queue)


def _parse_yaml(content: bytes, origin: str) -> dict[str, Any]:
    """As TorchServe does, this lets a key be given twice."""
    with yaml_errors(content, origin):
        root = compose_yaml(content)
        document = root and yaml.SafeLoader("").construct_document(root)
    if not isinstance(document, dict):
        raise SetupError(f'{origin} needs "key: value" lines, or TorchServe will not start.')
    return document
