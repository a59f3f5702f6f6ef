"""Recognising a model that was made for SageMaker's TorchServe images. It has no manifest."""

from __future__ import annotations

import os
from collections.abc import Collection
from fnmatch import filter as matching
from pathlib import Path

from surehand.core.model_config import CONFIG_NAMES
from surehand.torchserve_files.layout import store_in

CODE = "code"
REQUIREMENTS = f"{CODE}/requirements.txt"
PROGRAM_VARIABLE = "SAGEMAKER_PROGRAM"
WEIGHTS_ENDINGS = (".pt", ".pth")
_DEFAULT_MODULE = "inference"
_OF_OTHER_MODELS = {"handler.py", "config.json", *CONFIG_NAMES}


def script_module() -> str:
    """The name of the module that has `model_fn` and the other functions."""
    return os.environ.get(PROGRAM_VARIABLE, "").removesuffix(".py") or _DEFAULT_MODULE


def is_model(files: Collection[str]) -> bool:
    """Whether the files, named from the model's folder, are those of a SageMaker model."""
    if any(name.startswith("MAR-INF/") for name in files):
        return False
    if f"{CODE}/{_DEFAULT_MODULE}.py" in files:
        return True
    # The other layouts are also those of plain model folders, so they count only on SageMaker.
    if PROGRAM_VARIABLE not in os.environ:
        return False
    if os.environ[PROGRAM_VARIABLE] and matching(files, f"{CODE}/*.py"):
        return True
    top = {name for name in files if "/" not in name}
    has_weights = any(name.endswith(WEIGHTS_ENDINGS) for name in top)
    return f"{script_module()}.py" in top or (has_weights and not top & _OF_OTHER_MODELS)


def is_model_folder(folder: Path) -> bool:
    """A folder that also has archives, or a handler or config for surehand, is not one."""
    try:
        paths = (path for each in ("*", f"{CODE}/*", "MAR-INF/*") for path in folder.glob(each))
        if not is_model([str(path.relative_to(folder)) for path in paths]):
            return False
        if store_in(folder) or any(folder.glob("*.mar")):
            return False
        own = (folder / name for name in ("handler.py", *CONFIG_NAMES))
        return not any(file.is_file() and b"surehand" in file.read_bytes() for file in own)
    except OSError:  # Whatever opens the folder next reports the cause.
        return False


def files_in(path: Path) -> list[Path]:
    """A model folder's files, without those that serving it writes. Another path has none."""
    found = path.rglob("*") if is_model_folder(path) else ()
    return [each for each in found if each.is_file() and each.suffix not in (".pyc", ".log")]
