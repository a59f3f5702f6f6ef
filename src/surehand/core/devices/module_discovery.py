"""Finding the torch modules that an object holds, and whether they may be moved."""

from __future__ import annotations

import logging
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable

_OPAQUE = (
    *(str, bytes, int, float, type(None), type),
    *(types.ModuleType, types.FunctionType, types.MethodType, logging.Logger),
)
_DEEPEST = 8
_QUANTISED_LAYER = re.compile(r"^bitsandbytes\.|torch\.(ao\.)?nn\.(\w+\.)?quantized\.")


def attributes_of(holder: Any) -> dict[str, Any]:
    """Only what the object stores. A property might compute, download or fail."""
    stored = dict(getattr(holder, "__dict__", {}))
    for cls in type(holder).__mro__:
        if "__slots__" in vars(cls):
            slots = (
                name
                for name, each in vars(cls).items()
                if isinstance(each, types.MemberDescriptorType)
            )
            stored.update({name: getattr(holder, name) for name in slots if hasattr(holder, name)})
    return stored


def is_from(value: Any, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


def paths_to(root: Any, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Any, ...]]:
    """For each wanted object in reach, the shortest chain of holders that ends in it."""
    seen = {id(root)}
    waiting: deque[tuple[Any, ...]] = deque([(root,)])
    while waiting:
        path = waiting.popleft()
        if is_wanted(path[-1]):
            yield path
        elif len(path) <= _DEEPEST:
            for part in _parts(path[-1]):
                if not isinstance(part, _OPAQUE) and id(part) not in seen:
                    seen.add(id(part))
                    waiting.append((*path, part))


def _parts(holder: Any) -> Iterable[Any]:
    if isinstance(holder, (dict, list, tuple)):
        yield from holder.values() if isinstance(holder, dict) else holder
    yield from attributes_of(holder).values()


def reason_to_stay(module: Any) -> str | None:
    """Why this module would break, or lose what it was loaded for, if it were moved."""
    if is_from(module, "keras"):
        return "Keras places its own weights"
    for part in module.modules():
        stored: Mapping[str, Any] = vars(part)
        if stored.get("hf_device_map") or "_hf_hook" in stored:
            return "it was loaded with a device_map"
        if stored.get("is_quantized") or _QUANTISED_LAYER.search(_class_path(part)):
            return "it is quantised"
    return None


def _class_path(module: Any) -> str:
    """A TorchScript module keeps the name of the class that it was made from."""
    script = vars(module).get("_c")
    return str(script.qualified_name) if script is not None else f"{type(module).__module__}."
