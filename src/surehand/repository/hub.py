"""Fetching a model from Hugging Face by its id."""

from __future__ import annotations

import re
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.models.base import require

_WEIGHTS = ["*.safetensors"]
_OLDER_WEIGHTS = ["*.bin"]
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.jinja", "*.py"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "training_args.bin"]


def could_be_id(text: str) -> bool:
    """Whether the text may be a Hub id. A mistyped local path must not be sent to the Hub."""
    is_shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", text, re.ASCII) is not None
    is_local = Path(text.partition("/")[0]).exists()
    return is_shaped and not is_local and not text.lower().endswith((".py", ".mar", ".yaml"))


def download(model_id: str) -> Path:
    hub = require("huggingface_hub", extra="transformers")

    def fetch(patterns: list[str]) -> Path:
        return Path(
            hub.snapshot_download(
                model_id, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES
            )
        )

    try:
        folder = fetch(_SMALL_FILES + _WEIGHTS)
        return folder if any(folder.glob("*.safetensors")) else fetch(_OLDER_WEIGHTS)
    except Exception as error:
        raise SetupError(
            f"There is no file or folder at {model_id}, and Hugging Face gave no model of that "
            f"name ({type(error).__name__})."
        ) from None
