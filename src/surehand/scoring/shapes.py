"""The type that a table's column needs in order to hold all of its JSON values."""

from __future__ import annotations

import re
from functools import reduce
from typing import Any, Optional, Union

from surehand.core.protocol.messages import dump_json

Shape = Optional[Union[str, tuple["Shape"]]]
"""None if there are only nulls, a list's is that of its elements in a tuple, and else a name.

"big" is a whole number that a float cannot hold. "json" is anything that has no other shape.
"""

_NAMES = {bool: "bool", float: "float", str: "text", type(None): None}
_WIDER = {frozenset(("int", "float")): "float", frozenset(("int", "big")): "big"}
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")


def shape_of(value: Any) -> Shape:
    kind = type(value)
    if kind is int:
        return "int" if abs(value) <= 2**53 else "big" if abs(value) < 2**63 else "json"
    if kind is list:
        is_floats = set(map(type, value)) == {float}  # An embedding has thousands.
        return _list_of("float" if is_floats else reduce(merge, map(shape_of, value), None))
    return _NAMES.get(kind, "json")


def merge(first: Shape, second: Shape) -> Shape:
    if first is None or first == second:
        return second
    if second is None:
        return first
    if isinstance(first, tuple) and isinstance(second, tuple):
        return _list_of(merge(first[0], second[0]))
    return _WIDER.get(frozenset((first, second)), "json")  # type: ignore[arg-type]


def _list_of(element: Shape) -> Shape:
    return "json" if element == "json" else (element,)


def as_text(value: Any) -> str:
    """Return a text as it is, but for what a table cannot hold, and any other value as JSON."""
    text = value if isinstance(value, str) else dump_json(value).decode()
    return text if text.isprintable() else _UNWRITABLE.sub("\ufffd", text)
