"""Private. Handlers for folders that transformers saved."""

from __future__ import annotations

from pathlib import Path

from surehand.models.base import CatalogEntry
from surehand.models.huggingface.tasks import task_of


def _entry(class_name: str, *modules: str) -> CatalogEntry:
    return CatalogEntry(class_name, ("transformers", *modules), "transformers")


_BY_TASK = {
    "text-classification": _entry("TextClassifier"),
    "token-classification": _entry("TokenClassifier"),
    "question-answering": _entry("QuestionAnswerer"),
    "text-generation": _entry("TextGenerator"),
    "text2text-generation": _entry("TextToText"),
    "image-classification": _entry("ImageClassifier", "PIL"),
}
ANY_PIPELINE = _entry("AnyPipeline", "PIL")
ENTRIES = (*_BY_TASK.values(), ANY_PIPELINE)


def recognise(folder: Path) -> CatalogEntry | None:
    task = task_of(folder)
    return _BY_TASK.get(task, ANY_PIPELINE) if task else None
