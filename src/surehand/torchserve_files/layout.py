"""How to find a deployment's config.properties from its store, and its store from the config."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.torchserve_files.keys import PROPERTIES
from surehand.torchserve_files.location import read_file
from surehand.torchserve_files.properties import Config, parse_config

CONFIG_NAME = "config.properties"
STORE_NAMES = ("model-store", "model_store")


def is_named_like_a_config(path: Path) -> bool:
    """Whether the name suggests a config.properties. TorchServe's own snapshots end in .cfg."""
    is_other = path.suffix.lower() in (".py", ".yaml", ".yml")
    return (".properties" in path.name.lower() and not is_other) or path.suffix == ".cfg"


def is_a_config(path: Path) -> bool:
    """Whether the file is a config.properties. TorchServe accepts any name, so keys count too."""
    if is_named_like_a_config(path):
        return True
    is_unclear = path.suffix.lower() not in (".yaml", ".yml") and path.is_file()
    return is_unclear and bool(parse_config(read_file(path), path).in_effect.keys() & PROPERTIES)


def config_in(folder: Path) -> Path | None:
    return _first(Path.is_file, folder / "config" / CONFIG_NAME, folder / CONFIG_NAME)


def config_for(folder: Path) -> Path | None:
    """The config in the folder, or else one in its parent that uses the folder as its store."""
    if config := config_in(folder):
        return config
    if not (config := config_in(Path(os.path.normpath(folder / "..")))):
        return None
    if folder.resolve().name in STORE_NAMES:
        return config
    with suppress(OSError, SetupError):  # The parent's config may be unrelated and unreadable.
        store = store_of(parse_config(read_file(config), config, substitute=True), config)
        return config if store and store.samefile(folder) else None
    return None


def store_in(folder: Path) -> Path | None:
    return _first(Path.is_dir, *(folder / name for name in STORE_NAMES))


def working_dirs(config: Path) -> list[Path]:
    """The folders that TorchServe is likely to be started in when it is given this config."""
    if config.absolute().parent.name == "config":
        return [config.parent, Path(os.path.normpath(config.parent / ".."))]
    return [config.parent]


def stores_named(stated: str, config: Path) -> list[Path]:
    """The folders that a relative `model_store` may refer to."""
    return [home / stated for home in (*working_dirs(config), Path())]


def file_named(stated: str, config: Path) -> Path | None:
    return _first(Path.is_file, *(home / stated for home in (*working_dirs(config), Path())))


def folder_named(stated: str, config: Path) -> Path | None:
    return _first(Path.is_dir, *stores_named(stated, config))


def store_of(config: Config, path: Path) -> Path | None:
    stated, homes = config.text("model_store").strip(), working_dirs(path)
    if stated and not config.is_for_kserve:
        return folder_named(stated, path)
    beside = (home / name for home in homes for name in STORE_NAMES)
    return _first(Path.is_dir, *beside, Path(stated) if stated else None)


def _first(test: Callable[[Path], bool], *paths: Path | None) -> Path | None:
    for path in paths:
        with suppress(OSError):  # The name may be too long, or the folder unreadable.
            if path and test(path):
                return path
    return None
