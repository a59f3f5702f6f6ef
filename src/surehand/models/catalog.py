"""Which ready-made handler fits a model folder, judged by its files alone."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.models import (
    easyocr,
    huggingface,
    keras,
    sentence_transformers,
    simple_transformers,
    torch_module,
)
from surehand.models.base import CatalogEntry

# A wrapper's folder is also a transformers folder, so wrappers are asked first.
_LIBRARIES = (simple_transformers, sentence_transformers, huggingface, keras, easyocr, torch_module)
_OWN_HANDLER = "Write a handler (surehand new NAME) and give it the model with --model-dir."

CATALOG: tuple[CatalogEntry, ...] = tuple(
    entry for library in _LIBRARIES for entry in library.ENTRIES
)


def choose(folder: Path, title: str, options: Collection[str] = ()) -> CatalogEntry:
    if "task" in options and (folder / "config.json").is_file():
        return huggingface.ANY_PIPELINE
    for library in _LIBRARIES:
        # A config.json may be anyone's, and hold anything under the names that a library uses.
        with suppress(AttributeError, LookupError, TypeError):
            entry: CatalogEntry | None = library.recognise(folder)
            if entry:
                return entry
    raise SetupError(f"No ready-made handler fits {title}. {_cure(folder, title)}")


def _cure(folder: Path, title: str) -> str:
    if weights := sorted([*folder.glob("*.pt"), *folder.glob("*.pth")]):
        return f"{weights[0].name} is neither TorchScript nor torch.export's. {_OWN_HANDLER}"
    if (code := sorted(folder.glob("*.py"))) and not (folder / "config.json").exists():
        return f"To serve a handler, name its file, as in {Path(title, code[0].name)}."
    return _OWN_HANDLER
