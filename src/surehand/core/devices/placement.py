"""Putting a loaded model on its device, whatever wraps it."""

from __future__ import annotations

import logging
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, Callable, TypeVar

from surehand.core.logs import logger

_Model = TypeVar("_Model")
_Mover = TypeVar("_Mover", bound=Callable[[Any, str], object])
_DEVICE_ATTRIBUTES = ("device", "_device")

_OPAQUE = (
    *(str, bytes, int, float, type(None), type),
    *(types.ModuleType, types.FunctionType, types.MethodType, logging.Logger),
)
_MAX_DEPTH = 8
_QUANTISED_LAYER = re.compile(r"^bitsandbytes\.|torch\.(ao\.)?nn\.(\w+\.)?quantized\.")


class _Place:
    """`place(model, device)` moves a model to a device, sets eval mode, and returns the model.

    It takes a torch module, any object that holds modules, or a dict, list or tuple of these, and
    updates a wrapper's own `device`. What must not move is left where it is, with a log line.
    """

    def __init__(self) -> None:
        self._movers: dict[type, Callable[[Any, str], object]] = {}

    def register(self, wrapper: type) -> Callable[[_Mover], _Mover]:
        """Decorates a function `(model, device)` that moves this class's instances in place."""

        def add(mover: _Mover) -> _Mover:
            self._movers[wrapper] = mover
            return mover

        return add

    def __call__(self, model: _Model, device: Any) -> _Model:
        placed: _Model = self._place(model, str(device), set())
        return placed

    def _place(self, model: Any, device: str, entered: set[int]) -> Any:
        if _is_torch(model, "Tensor"):
            return model.to(device)
        if not isinstance(model, (dict, list, tuple)) or self._moves_as_one(model):
            self._place_wrapper(model, device)
            return model
        if id(model) in entered:
            return model
        entered.add(id(model))
        # Each part of a plain container stands alone: one that must stay holds back no other.
        parts = model.items() if isinstance(model, dict) else enumerate(model)
        placed = (
            (key, part, self._place(part, device, entered))
            for key, part in parts
            if not _is_data(part)
        )
        return _with_parts(model, {key: new for key, old, new in placed if new is not old})

    def _mover_for(self, value: Any) -> Callable[[Any, str], object] | None:
        return next((self._movers[cls] for cls in type(value).__mro__ if cls in self._movers), None)

    def _moves_as_one(self, value: Any) -> bool:
        return (
            bool(self._mover_for(value))
            or _is_torch(value, "nn.Module")
            or _is_from(value, "keras")
        )

    def _place_wrapper(self, wrapper: Any, device: str) -> None:
        if "torch" not in sys.modules and not self._movers:
            return
        paths = list(_paths_to(wrapper, self._moves_as_one))
        modules = [path[-1] for path in paths if not self._mover_for(path[-1])]
        for module in modules:
            with suppress(AttributeError, NotImplementedError):  # Keras, and torch.export
                module.eval()
        # A wrapper sends its inputs to one device, so its modules move together or not at all.
        reason = next(filter(None, map(_reason_not_to_move, modules)), None)
        if reason:
            logger.info("Leaving %s where it is: %s.", type(wrapper).__name__, reason)
            return
        for *holders, part in paths:
            (self._mover_for(part) or _move_module)(part, device)
            for holder in holders:
                _update_device_attribute(holder, device)


def _is_torch(value: Any, name: str) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch) and isinstance(value, attrgetter(name)(torch))


def _is_data(value: Any) -> bool:
    return value is None or isinstance(value, (str, bytes, int, float))


def _with_parts(container: Any, moved: dict[Any, Any]) -> Any:
    """A tensor does not move in place, so its container gets the moved one."""
    if moved and isinstance(container, tuple):
        parts = [moved.get(index, part) for index, part in enumerate(container)]
        return getattr(container, "_make", tuple)(parts)
    for key, part in moved.items():
        container[key] = part
    return container


def _move_module(module: Any, device: str) -> None:
    torch = sys.modules["torch"]
    module.to(device)
    target = torch.device(device)
    for part in module.modules():
        _update_device_attribute(part, device)
        if isinstance(part, torch.nn.DataParallel):
            # It spreads over every GPU and demands the first; a worker has one. With no ids it
            # calls its module directly.
            index = [target.index or 0] if target.type == "cuda" else []
            vars(part).update(device_ids=index, output_device=target, src_device_obj=target)


def _update_device_attribute(holder: Any, device: str) -> None:
    """Update the device that a wrapper sends its inputs to, in the form that it keeps."""
    torch, stored = sys.modules.get("torch"), _attributes_of(holder)
    for name in _DEVICE_ATTRIBUTES:
        old = stored.get(name)
        if torch and isinstance(old, torch.device):
            object.__setattr__(holder, name, torch.device(device))
        elif isinstance(old, str):
            object.__setattr__(holder, name, device)
        elif type(old) is int and device.startswith(("cpu", "cuda")):
            object.__setattr__(holder, name, -1 if device == "cpu" else int(device[5:] or 0))
    if _is_from(holder, "simpletransformers") and hasattr(stored.get("args"), "n_gpu"):
        holder.args.n_gpu = 1  # Or each predict wraps the model in DataParallel.
        holder.args.fp16 = holder.args.fp16 and device.startswith("cuda")


def _attributes_of(holder: Any) -> dict[str, Any]:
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


def _is_from(value: Any, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(value).__mro__)


def _paths_to(root: Any, is_wanted: Callable[[Any], bool]) -> Iterator[tuple[Any, ...]]:
    """For each wanted object in reach, the shortest chain of holders that ends in it."""
    seen = {id(root)}
    waiting: deque[tuple[Any, ...]] = deque([(root,)])
    while waiting:
        path = waiting.popleft()
        if is_wanted(path[-1]):
            yield path
        elif len(path) <= _MAX_DEPTH:
            for part in _parts(path[-1]):
                if not isinstance(part, _OPAQUE) and id(part) not in seen:
                    seen.add(id(part))
                    waiting.append((*path, part))


def _parts(holder: Any) -> Iterable[Any]:
    if isinstance(holder, (dict, list, tuple)):
        yield from holder.values() if isinstance(holder, dict) else holder
    yield from _attributes_of(holder).values()


def _reason_not_to_move(module: Any) -> str | None:
    """Why this module would break, or lose what it was loaded for, if it were moved."""
    if _is_from(module, "keras"):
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


place = _Place()
