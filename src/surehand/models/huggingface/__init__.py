"""Private. Handlers for folders that transformers saved."""

from __future__ import annotations

from pathlib import Path

from surehand.models.base import Entry, read_json

TEXT_CLASSIFIER = Entry("TextClassifier", ("transformers",), "transformers")
ENTRIES = (TEXT_CLASSIFIER,)


def recognise(folder: Path) -> Entry | None:
    architectures = read_json(folder / "config.json").get("architectures") or [""]
    return TEXT_CLASSIFIER if str(architectures[0]).endswith("ForSequenceClassification") else None
