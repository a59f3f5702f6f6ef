"""Refuses a handler whose annotation can never take the items of a task that it serves."""

from __future__ import annotations

import typing
from typing import Any

from surehand.core.errors import SetupError
from surehand.core.schema import annotations as ann
from surehand.core.schema.raw import SCALAR_TYPES
from surehand.core.schema.signature import Signature, model_hook
from surehand.core.tasks import declared_tasks

# Each task has a sample of its item, a description, and an annotation that takes it.
_ITEMS: dict[str, tuple[Any, str, str]] = {
    "chat": ([{}], "a list of messages", "list[dict]"),
    "completions": ("", "a text", "str"),
    "embeddings": ("", "a text", "str"),
    "rerank": (["", ""], "a query and a document", "tuple[str, str]"),
    "transcriptions": (b"", "a file's bytes", "bytes"),
}


def check_task_items(cls: type, signature: Signature) -> None:
    tasks, is_ready_made = declared_tasks(cls)
    if is_ready_made:  # A subclass that takes other items never asked for these tasks.
        return
    for task in sorted(tasks):
        sample, description, annotation = _ITEMS[task]
        if not _may_take(sample, *signature.item_annotation):
            hook = "preprocess" if "preprocess" in signature.hooks else model_hook(cls)
            whole = f"so predict takes list[{annotation}], " if hook == "predict" else ""
            raise SetupError(
                f"{cls.__name__} serves {task}, whose item is {description}, but the annotation "
                f"of its {hook} cannot take that. Annotate each item as {annotation}, {whole}"
                f'or remove "{task}" from @serves.'
            )


def _may_take(item: Any, annotation: Any, namespace: dict[str, Any]) -> bool:
    """No validator runs. An annotation that can have one of its own may take anything."""
    metadata: list[Any] = []
    annotation = ann.resolve(annotation, namespace, metadata)
    base = ann.base_of(annotation)
    if metadata or ann.is_subclass(annotation, "pydantic", "BaseModel"):
        return True
    if ann.is_union(annotation):
        return any(_may_take(item, each, namespace) for each in typing.get_args(annotation))
    if base is tuple or ann.is_sequence(annotation):
        return isinstance(item, list) and _may_take(item[0], ann.argument(annotation, 0), namespace)
    if ann.is_mapping(annotation) or ann.record_fields(annotation) is not None:
        return isinstance(item, dict)
    if base in (str, bytes):  # Each is converted to the other.
        return isinstance(item, (str, bytes))
    return base not in SCALAR_TYPES
