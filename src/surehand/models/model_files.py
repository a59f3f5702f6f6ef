"""Finding the one file in a folder that holds the model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from surehand.core.errors import SetupError, quote, suggest


def choose_file(found: Sequence[Path], wanted: str | None, kind: str, folder: Path) -> Path:
    """The file that the `file` option names, or else the only one."""
    by_name = {path.name: path for path in found}
    if not found:
        raise SetupError(f"{folder} holds no {kind}.")
    if wanted is not None and wanted not in by_name:
        raise SetupError(f"handler: file {quote(wanted)} is no {kind}. {suggest(wanted, by_name)}")
    if wanted is None and len(found) > 1:
        raise SetupError(
            f"{folder} holds several models: {', '.join(by_name)}. "
            "Name one as `file` in the handler: section of model-config.yaml."
        )
    return found[0] if wanted is None else by_name[wanted]
