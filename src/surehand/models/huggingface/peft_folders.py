"""Finds a PEFT adapter's base model, and makes one folder that holds both.

The command line imports this module, so it reads files and imports no library.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Optional

from surehand.core.errors import SetupError, quote
from surehand.core.logs import logger
from surehand.models.base import read_object

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
HUB_ID = r"\w[\w.-]*(/\w[\w.-]*)?"

Download = Callable[[str, Optional[str]], Optional[Path]]
"""Takes a Hub id and a revision, and returns the model's folder, or None if it has none."""

# These are in the order in which transformers looks for them.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_SETTINGS = re.compile(r"(generation_|(\w+_)?(pre)?processor_)?config\.json|(?!handler\.)\w+\.py")
_TOKENIZER = re.compile(
    r".*(token|vocab|merges|chat_template|normalizer).*\.(json|txt|jinja)"
    r"|.*\.(model|spm|codes|tiktoken)"
)


def adapter_folders(folder: Path) -> list[Path]:
    """Return the folders of the adapters that the model's library would apply."""
    # A sentence-transformers model may keep its networks in subfolders.
    parts = sorted(folder.glob("*/")) if (folder / "modules.json").is_file() else []
    return [
        each
        for each in [folder, *(part for part in parts if not part.name.startswith("checkpoint-"))]
        if any((each / name).is_file() for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))
    ]


def _checked_config(folder: Path) -> dict[str, Any]:
    """Read the adapter's settings, and refuse an adapter that is not whole or not PEFT's."""
    config = read_object(folder / ADAPTER_CONFIG)
    if not (folder / ADAPTER_CONFIG).is_file():
        problem = f"an adapter's weights, but no {ADAPTER_CONFIG}"
    elif not config.get("peft_type"):
        problem = f"an {ADAPTER_CONFIG} with no peft_type, so PEFT did not write it"
    elif not any((folder / name).is_file() for name in ADAPTER_WEIGHTS):
        problem = f"{ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}"
    else:
        return config
    raise SetupError(
        f"{folder} has {problem}. Save the adapter again with PEFT's save_pretrained, or remove "
        "its files to serve the model without it."
    )


def has_weights(folder: Path) -> bool:
    """Return whether the folder holds weights that transformers can read."""
    return any((folder / name).is_file() for name in _WEIGHTS)


def with_bases(folder: Path, scratch: Path, download: Download, reads_paths: bool = True) -> Path:
    """Return a folder in which each adapter lies beside its base model.

    That is `folder` itself, or else a folder of links in `scratch`. An adapter whose base cannot be
    found stays as it is, since a handler of the user's may know where it is. See `check_has_base`.
    Without `reads_paths`, a base can only be a Hub id.
    """
    alone = (each for each in adapter_folders(folder) if not has_weights(each))
    bases = {each: base for each in alone if (base := _find_base(each, download, reads_paths))}
    if not bases:
        return folder
    whole = linked_copy(folder, scratch, bases)
    for adapter, base in bases.items():
        _warn_of_unknown_labels(adapter)
        target = whole / adapter.relative_to(folder)
        for file in _base_files(base, adapter):
            if not (target / file.name).exists():
                (target / file.name).symlink_to(file.absolute())
    return whole


def check_has_base(adapter: Path, title: str) -> None:
    name = _checked_config(adapter).get("base_model_name_or_path")
    if not has_weights(adapter):
        problem = f"its base model, {quote(name)}, was not found" if name else "names no base model"
        raise SetupError(
            f"{title} is a PEFT adapter, and {problem}. "
            "Copy the base model's files into the adapter's folder, or set "
            f"base_model_name_or_path in {ADAPTER_CONFIG} to its folder or Hugging Face id."
        )


def linked_copy(folder: Path, scratch: Path, parts: Iterable[Path]) -> Path:
    """Make a folder of links to `folder`'s files, with such a folder for each of `parts` too."""
    copy = Path(tempfile.mkdtemp(dir=scratch), folder.name or "model")
    for source in dict.fromkeys([folder, *parts]):
        target = copy / source.relative_to(folder)
        target.unlink(missing_ok=True)
        target.mkdir()
        for path in source.iterdir():
            (target / path.name).symlink_to(path.absolute())
    return copy


def _find_base(adapter: Path, download: Download, reads_paths: bool) -> Path | None:
    config = read_object(adapter / ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) < 256):
        return None
    # PEFT records the path as it was given, which is relative to where the training ran.
    places = [Path(name), *(parent / name for parent in (adapter, adapter.absolute().parent))]
    base = next(filter(has_weights, places), None) if reads_paths else None
    # A name whose first part exists here is a path, so it is not sent to the Hub as an id.
    is_path = reads_paths and Path(name.partition("/")[0]).exists()
    if base is None and re.fullmatch(HUB_ID, name, re.ASCII) and not is_path:
        revision = config.get("revision")
        base = download(name, revision if isinstance(revision, str) else None)
    if base and (base / ADAPTER_CONFIG).is_file():
        raise SetupError(
            f"The base model of {adapter}, {quote(name)}, has an adapter of its own, and it is not "
            "clear whether that applies too. Merge that adapter into it, or remove its files."
        )
    return base


def _warn_of_unknown_labels(adapter: Path) -> None:
    saved = str(read_object(adapter / ADAPTER_CONFIG).get("modules_to_save"))
    if re.search("classifier|score", saved) and not (adapter / "config.json").is_file():
        logger.warning(
            "The adapter has a head of its own but no config.json, so the names of its labels and "
            "its problem_type, such as multi-label or regression, come from its base model. To "
            "keep yours, call model.config.save_pretrained(folder) after training."
        )


def _base_files(base: Path, adapter: Path) -> list[Path]:
    """Return only what transformers reads, so that no other file changes the kind of the model."""
    # If the adapter has a tokenizer, any file from the base's could override a part of it.
    has_tokenizer = any(adapter.glob("tokenizer*.json"))
    weights = next((name for name in _WEIGHTS if (base / name).is_file()), "")
    index = read_object(base / weights) if weights.endswith(".json") else {}
    shards = index["weight_map"].values() if isinstance(index.get("weight_map"), dict) else ()
    names = {
        weights,
        *(each for each in map(str, shards) if each.endswith((".safetensors", ".bin"))),
    }
    return [
        file
        for file in base.iterdir()
        if file.name in names
        or _SETTINGS.fullmatch(file.name)
        or (not has_tokenizer and _TOKENIZER.fullmatch(file.name))
    ]
