"""Private. The handler for a model saved by Keras 3."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from surehand.models.base import CatalogEntry

# Keras needs no back end in particular, but an archive must ask for what it was tried with.
_COMPANIONS = tuple(filter(find_spec, ("tensorflow", "jax", "PIL")))
KERAS_MODEL = CatalogEntry("KerasModel", ("keras", *_COMPANIONS), "keras")
ENTRIES = (KERAS_MODEL,)

_UNZIPPED = ("config.json", "metadata.json", "model.weights.h5")
_WEIGHTS_ALONE = ("weights.h5", "tf_model.h5")


def recognise(folder: Path) -> CatalogEntry | None:
    return KERAS_MODEL if saved_models(folder) else None


def saved_models(folder: Path) -> list[Path]:
    if all((folder / name).is_file() for name in _UNZIPPED):
        return [folder]
    older = [path for path in folder.glob("*.h5") if not path.name.endswith(_WEIGHTS_ALONE)]
    return sorted(folder.glob("*.keras")) or sorted(older)
