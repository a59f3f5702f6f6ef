"""What a handler's annotation says about its items, and the wrappers that clients put around one.

An object such as `{"data": ...}` or `{"inputs": ...}`, or a form, is itself the item if the handler
could take it. Otherwise it is read as a wrapper. The annotation alone decides which.
"""

from __future__ import annotations

import typing
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Callable

from surehand.core.schema import annotations as ann
from surehand.core.schema.raw import SCALAR_TYPES

ITEM_FIELDS = ("data", "body")
"""The names under which TorchServe's clients send an item of any type."""
_FILE_FIELDS = ("image", "image_bytes", "audio", "file")


@dataclass(frozen=True)
class ItemTypes:
    """The defaults describe a handler with no annotation."""

    takes_text: bool = False
    takes_bytes: bool = False
    required_keys: frozenset[frozenset[str]] = frozenset({frozenset()})
    """The keys that each kind of object needs. A plain `dict` needs none."""
    has_task_fields: bool = False
    """Whether it is a ready-made handler that takes a file, or fields that depend on its task."""

    def takes_object(self, keys: Collection[str]) -> bool:
        return any(all(key in keys for key in required) for required in self.required_keys)

    def may_have_key(self, key: str) -> bool:
        return any(not required or key in required for required in self.required_keys)

    def unwrapping(self, validate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a validator that first takes an item out of its wrapper."""
        if self.takes_object(()):
            return validate
        return lambda item: validate(self._unwrap(item) if type(item) is dict else item)

    def _unwrap(self, item: dict[str, Any]) -> Any:
        if len(item) != 1 or self.takes_object(item):
            return item
        ((key, value),) = item.items()
        if key in ITEM_FIELDS:
            return value
        if key in _FILE_FIELDS and self.takes_bytes:
            # A handler that takes text too must not read a file's base64 as a text.
            return {"b64": value} if isinstance(value, str) else value
        return item


def item_types_of(annotation: Any, namespace: dict[str, Any]) -> ItemTypes:
    members = list(_members(annotation, namespace))
    is_ready_made = namespace.get("__name__", "").startswith("surehand.")
    has_task_fields = is_ready_made and bytes in members and dict[str, Any] in members
    if has_task_fields:  # It checks the keys itself, and no task has those of a wrapper.
        members.remove(dict[str, Any])
    # Any other class may take any object, since it can have aliases and validators of its own.
    required_keys = frozenset(
        frozenset(ann.required_keys(each)) for each in members if not _refuses_objects(each)
    )
    return ItemTypes(str in members, bytes in members, required_keys, has_task_fields)


def _members(annotation: Any, namespace: dict[str, Any]) -> Iterator[Any]:
    annotation = ann.resolve(annotation, namespace)
    if ann.is_union(annotation):
        for member in typing.get_args(annotation):
            yield from _members(member, namespace)
    else:
        yield annotation


def _refuses_objects(annotation: Any) -> bool:
    return (
        ann.base_of(annotation) in (*SCALAR_TYPES, tuple, typing.Literal)
        or ann.is_sequence(annotation)
        or ann.is_subclass(annotation, "numpy", "ndarray")
    )
