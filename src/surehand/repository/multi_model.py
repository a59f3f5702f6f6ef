"""SageMaker's multi-model mode, where the platform puts models in a folder and registers them."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from surehand.core.errors import SetupError, quote


def is_multi_model() -> bool:
    return os.environ.get("SAGEMAKER_MULTI_MODEL", "").lower() == "true"


def folder_inside(models: Path, url: str) -> Path:
    """The platform sends no API key, so a caller may name only a folder that the platform fills."""
    with suppress(OSError, ValueError, RuntimeError):  # The name is too long, or links form a loop.
        path = Path(url).resolve()
        if Path(url).is_absolute() and models.resolve() in path.parents and path.is_dir():
            return path
    raise SetupError(f"url must be the full path of a folder inside {models}, not {quote(url)}.")
