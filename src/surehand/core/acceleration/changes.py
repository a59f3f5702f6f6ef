"""Notices changes to a network that a copy of it in another runtime would miss."""

from __future__ import annotations

from itertools import chain
from operator import is_
from typing import Any

from surehand.core.logs import logger

_CONTAINERS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_SAMPLED_WEIGHTS = 4


class Snapshot:
    """Remembers a network's layers, hooks and weights. It is quick enough for every request."""

    def __init__(self, network: Any, consequence: str) -> None:
        self._consequence = consequence
        self._network, modules = network, list(network.modules())
        self._dicts = [vars(module)[name] for module in modules for name in _CONTAINERS]
        # The top module's attributes are left out, because `generate` changes them.
        self._dicts += map(vars, modules[1:])
        self._tensors = [*network.parameters(), *network.buffers()]
        self._versioned = [each for each in self._tensors if not each.is_inference()]
        # torch's version counter misses changes made through `.data`, so compare a few values too.
        rows = (each.detach().numpy()[(0,) * (each.ndim - 1)] for each in network.parameters())
        self._samples = [row[:_SAMPLED_WEIGHTS] for row in rows]
        self._saved = self._objects(), self._addresses_and_versions(), self._values()
        self._has_changed = False

    def has_changed(self) -> bool:
        """Log a warning the first time that the answer is yes."""
        if not self._has_changed and not self._is_same():
            self._has_changed = True
            logger.warning(
                "The model has changed since it was copied to ONNX Runtime. %s", self._consequence
            )
        return self._has_changed

    def _is_same(self) -> bool:
        (objects, addresses, values), now = self._saved, self._objects()
        return (
            len(now) == len(objects)
            and all(map(is_, now, objects))
            and self._addresses_and_versions() == addresses
            and self._values() == values  # The samples are safe to read only at the same addresses.
        )

    def _objects(self) -> list[Any]:
        own = vars(self._network).get("forward")
        return [own, *chain.from_iterable(map(dict.values, filter(None, self._dicts)))]

    def _addresses_and_versions(self) -> list[int]:
        return [each.data_ptr() for each in self._tensors] + [e._version for e in self._versioned]

    def _values(self) -> list[bytes]:
        return [each.tobytes() for each in self._samples]
