"""Moves a loaded model to its device, finding the torch modules inside any wrapper."""

from __future__ import annotations

import logging
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from operator import attrgetter
from typing import Any, Callable, TypeVar

from surehand.core.errors import SetupError, summarize
from surehand.core.logs import logger

_Model = TypeVar("_Model")
_Mover = TypeVar("_Mover", bound=Callable[[Any, str], object])
_DEVICE_ATTRIBUTES = ("device", "_device")

_OPAQUE = (
    *(str, bytes, int, float, type(None), type),
    *(types.ModuleType, types.FunctionType, types.MethodType, logging.Logger),
)
_MAX_DEPTH = 8
_CPU_ONLY_LAYER = re.compile(r"torch\.(ao\.)?nn\.(\w+\.)?quantized\.")


class _Place:
    """`place(model, device)` moves a model to a device, sets eval mode, and returns the model.

    It takes a torch module, any object that holds modules, or a dict, list or tuple of these, and
    updates a wrapper's own `device`. A model that must not be moved, such as one that is spread
    over several devices, is left where it is, and the log says why.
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
        # A container's elements are placed separately, so one that must stay does not keep the
        # others from moving.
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
            # Keras models have no eval, and torch.export's modules refuse it.
            with suppress(AttributeError, NotImplementedError):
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
    """Put the moved tensors into their container, since `Tensor.to` returns a copy."""
    if moved and isinstance(container, tuple):
        parts = [moved.get(index, part) for index, part in enumerate(container)]
        return getattr(container, "_make", tuple)(parts)
    for key, part in moved.items():
        container[key] = part
    return container


def _move_module(module: Any, device: str) -> None:
    torch = sys.modules["torch"]
    if any(map(_is_quantised, module.modules())):
        _move_quantised(module, device)
    else:
        module.to(device)
    target = torch.device(device)
    for part in module.modules():
        _update_device_attribute(part, device)
        if isinstance(part, torch.nn.DataParallel):
            # DataParallel uses every GPU and needs its weights on the first, but a worker has only
            # one. With no device ids, it calls its module directly.
            index = [target.index or 0] if target.type == "cuda" else []
            vars(part).update(device_ids=index, output_device=target, src_device_obj=target)


def _is_quantised(part: Any) -> bool:
    """Return whether transformers or bitsandbytes quantised this module."""
    return bool(vars(part).get("is_quantized")) or _is_from(part, "bitsandbytes")


def _move_quantised(module: Any, device: str) -> None:
    target = sys.modules["torch"].empty(0, device=device).device  # This gives "cuda" its index.
    if all(each.device == target for each in chain(module.parameters(), module.buffers())):
        return  # Some formats refuse even a move to the device that they are on.
    try:
        module.to(device)
    except (ValueError, NotImplementedError) as error:
        raise SetupError(
            f"{type(module).__name__} is quantised, and cannot move to {device}: "
            f"{summarize(error)}. Load it there, with from_pretrained(..., device_map=device)."
        ) from error
    for part in module.modules():
        if vars(part).get("hf_device_map"):
            part.hf_device_map = {"": device}


def _update_device_attribute(holder: Any, device: str) -> None:
    """Set a wrapper's device attribute, keeping its type: `torch.device`, text or an index."""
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
        holder.args.n_gpu = 1  # Otherwise each predict wraps the model in DataParallel.
        holder.args.fp16 = holder.args.fp16 and device.startswith("cuda")


def _attributes_of(holder: Any) -> dict[str, Any]:
    """Return an object's stored attributes. Properties are skipped, as they may do any work."""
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
    """Yield the shortest chain of references from `root` to each wanted object."""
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
    """Return the reason why moving this module would break it, or None if it can move."""
    if _is_from(module, "keras"):
        return "Keras places its own weights"
    for part in module.modules():
        stored: Mapping[str, Any] = vars(part)
        mapped = set((stored.get("hf_device_map") or {}).values())
        # transformers 4 gives a quantised model a map with one device, even if nobody asked for it.
        if len(mapped) > (1 if _is_quantised(part) else 0) or "_hf_hook" in stored:
            return "it was loaded with a device_map"
        if _CPU_ONLY_LAYER.search(_class_path(part)):
            return "torch's quantised layers run only on a CPU, so set device to cpu"
    return None


def _class_path(module: Any) -> str:
    """Return the module's class path. For TorchScript, it is that of the original class."""
    script = vars(module).get("_c")
    return str(script.qualified_name) if script is not None else f"{type(module).__module__}."


place = _Place()
