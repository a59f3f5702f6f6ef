"""Opening an archive, from `surehand pack` or from plain `torch-model-archiver`."""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from surehand.adapters.record import RECORD_FILE, Record, parse_record
from surehand.archive.unpacking import check_members, extract
from surehand.errors import SetupError
from surehand.model_config import MAX_FILE_BYTES, ModelConfig, parse_model_config

_MANIFEST = "MAR-INF/MANIFEST.json"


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
        with _opened(self.path) as archive:
            extract(archive, self.path, folder)


def read_archive(path: Path) -> Archive:
    """Reads the small files only."""
    with _opened(path) as archive:
        try:
            model = json.loads(_small_file(archive, _MANIFEST))["model"]
            name, version, handler = model["modelName"], model["modelVersion"], model["handler"]
            config_file = model.get("configFile")
            config_text = _small_file(archive, config_file) if config_file else b""
        except (LookupError, ValueError, TypeError, RecursionError):
            raise SetupError(
                f"{path} has no usable {_MANIFEST}, so it is not a model archive."
            ) from None
        is_packed = RECORD_FILE in archive.namelist()
        if is_packed:
            record = parse_record(_small_file(archive, RECORD_FILE), str(path))
        else:
            module = str(handler).partition(":")[0].rpartition("/")[2].removesuffix(".py")
            record = Record(f"{module}.py", None, ".")
    config = parse_model_config(config_text, f"{path}: {config_file}")
    return Archive(path, str(name), str(version), record, config, is_packed)


def _small_file(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as file:
        return file.read(MAX_FILE_BYTES + 1)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_members(archive, path)
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise SetupError(
            f"{path} is not a whole zip archive ({error}). Copy or pack it again."
        ) from None
