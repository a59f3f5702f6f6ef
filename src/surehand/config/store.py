"""The archives in a model store, in each format that TorchServe loads, without unpacking them."""

from __future__ import annotations

import json
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import yaml

from surehand.adapters.record import RECORD_FILE
from surehand.config.model_keys import without_derived_keys
from surehand.errors import SetupError, quote, summarize
from surehand.model_config import MAX_FILE_BYTES, ModelConfig, parse_model_config
from surehand.settings import normalize_name

_MANIFEST = "MAR-INF/MANIFEST.json"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, RuntimeError)

_Contents = tuple[dict[str, int], Callable[[str], "IO[bytes] | None"]]
"""The size of each file, and a way to open one."""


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


def find_store(folder: Path) -> Path:
    """The folder itself, or the store in the one that `pack` wrote."""
    for store in (folder / "model-store", folder):
        if store.is_dir() and any(map(_is_archive, store.iterdir())):
            return store
    raise SetupError(
        f"{folder} is not a folder of archives (.mar, .tar.gz, or folders with {_MANIFEST})."
    )


def read_store(store: Path, skip: Collection[Path] = ()) -> list[ServedArchive]:
    """By name, and the highest version of each first."""
    paths = [path for path in sorted(store.iterdir()) if path not in skip and _is_archive(path)]
    by_version = sorted(map(read_served, paths), key=_version_order, reverse=True)
    return sorted(by_version, key=lambda archive: archive.name)


def _version_order(archive: ServedArchive) -> list[tuple[int, str]]:
    return [(len(digits), digits) for digits in re.findall(r"[1-9]\d*|0\b", archive.version)]


def _is_archive(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    return bool(_root_of(path)) if path.is_dir() else path.name.endswith((".mar", ".tar.gz"))


def _root_of(folder: Path) -> Path | None:
    """TorchServe looks inside a folder that holds one folder and nothing else."""
    try:
        inside = list(folder.iterdir())
        root = inside[0] if len(inside) == 1 else folder
        return root if (root / _MANIFEST).is_file() else None
    except PermissionError:  # lost+found, on a volume of its own
        return None


def read_served(path: Path) -> ServedArchive:
    if ".." in path.name or "$$" in path.name:
        raise SetupError(f'TorchServe cannot load {quote(path.name)}: rename it without ".." or $.')
    try:
        with _opened(path) as (sizes, open_file):

            def read(name: str) -> bytes:
                file = open_file(name) if name in sizes else None
                if not file:
                    raise SetupError(f"{path} has no {quote(name)}. Pack it again.")
                with file:
                    return file.read(MAX_FILE_BYTES + 1)

            name, version, runtime, config_file = _parse_manifest(read(_MANIFEST), path)
            content = read(config_file) if config_file else b"{}"
    except _DAMAGE as error:
        raise SetupError(
            f"{path} is not a whole archive ({summarize(error)}). Copy or pack it again."
        ) from None
    origin = f"{path}: {config_file}"
    document = _parse_yaml(content, origin)
    is_packed = RECORD_FILE in sizes
    if is_packed:
        config = without_derived_keys(parse_model_config(content, origin))
    elif "surehand" in map(normalize_name, document):
        config = parse_model_config(content, origin)
    else:  # Another handler's own keys need not follow surehand's rules.
        config = ModelConfig(torchserve=document)
    return ServedArchive(name, version, path.name, config, is_packed, sum(sizes.values()), runtime)


def _parse_manifest(content: bytes, path: Path) -> tuple[str, str, str, str]:
    try:
        manifest = json.loads(content, parse_float=str, parse_int=str)
        model = manifest["model"]
        name, version = model["modelName"], model["modelVersion"]
        runtime, config_file = manifest.get("runtime") or "python", model.get("configFile") or ""
        fields = (name, version, runtime, config_file)
        # In a config, TorchServe would replace $$NAME$$ with that environment variable.
        if _NAME.fullmatch(name) and "$$" not in "".join(fields):
            return fields
    except (LookupError, ValueError, TypeError, RecursionError):
        pass
    raise SetupError(f"{path} has no usable name and version in {_MANIFEST}. Pack it again.")


def _parse_yaml(content: bytes, origin: str) -> dict[str, Any]:
    if len(content) > MAX_FILE_BYTES:
        raise SetupError(f"{origin} is over {MAX_FILE_BYTES:,} bytes. Move data to its own file.")
    try:
        document = yaml.safe_load(content)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise SetupError(f"{origin} is not valid YAML ({summarize(error)}).") from None
    if not isinstance(document, dict):
        raise SetupError(f'{origin} needs "key: value" lines, or TorchServe will not start.')
    return document


@contextmanager
def _opened(path: Path) -> Iterator[_Contents]:
    if root := path.is_dir() and _root_of(path):
        files = {each.relative_to(root).as_posix(): each for each in root.rglob("*")}
        sizes = {name: each.stat().st_size for name, each in files.items() if each.is_file()}
        yield sizes, lambda name: files[name].open("rb")
    elif path.suffix == ".mar":
        with zipfile.ZipFile(path) as zipped:
            yield {each.filename: each.file_size for each in zipped.infolist()}, zipped.open
    else:
        with tarfile.open(path, "r:gz") as tar:
            # TorchServe drops each member's top folder.
            members = {
                posixpath.normpath(each.name.split("/", 1)[-1]): each
                for each in tar
                if each.isfile()
            }
            sizes = {name: each.size for name, each in members.items()}
            yield sizes, lambda name: tar.extractfile(members[name])
