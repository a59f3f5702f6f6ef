"""Notices changes to a network that a copy of it in another runtime would miss."""

from __future__ import annotations

from typing import Any

from surehand.core.logs import logger

_SAMPLED_WEIGHTS = 4


class Snapshot:
    """Remembers a network's layers, hooks and weights. It is quick enough for every request."""

    def __init__(self, network: Any) -> None:
        self._modules = list(network.modules())
        self._tensors = [*network.parameters(), *network.buffers()]
        self._versioned = [each for each in self._tensors if not each.is_inference()]
        # torch's version counter misses changes made through `.data`, so compare a few values too.
        rows = (each.detach().numpy()[(0,) * (each.ndim - 1)] for each in network.parameters())
        self._samples = [row[:_SAMPLED_WEIGHTS] for row in rows]
        self._state = self._structure(), self._values()
        self._has_changed = False

    def has_changed(self) -> bool:
        """Log a warning the first time that the answer is yes."""
        structure, values = self._state
        # The samples may be read only while the weights are where they were.
        if not self._has_changed and (self._structure() != structure or self._values() != values):
            self._has_changed = True
            logger.warning(
                "The model has changed since it was copied to ONNX Runtime, so it now runs in "
                "torch, in chunks. Set runtime to eager to keep continuous batching."
            )
        return self._has_changed

    def _structure(self) -> list[Any]:
        state = [each.data_ptr() for each in self._tensors]
        state += [each._version for each in self._versioned]
        for module in self._modules:
            own = vars(module)
            state += own["training"], id(own.get("forward")), *own["_modules"].values()
            state += *own["_forward_hooks"], *own["_forward_pre_hooks"]
            state += map(id, (*own["_parameters"].values(), *own["_buffers"].values()))
        return state

    def _values(self) -> list[bytes]:
        return [each.tobytes() for each in self._samples]
