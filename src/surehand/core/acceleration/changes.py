"""Notices changes to a network that a copy of it in another runtime would miss."""

from __future__ import annotations

from typing import Any

_SAMPLED_WEIGHTS = 4


class Snapshot:
    """Remembers a network's layers, hooks and weights. It is quick enough for every request."""

    def __init__(self, network: Any) -> None:
        self._modules = list(network.modules())
        self._weights = [each for each in network.parameters() if not each.is_inference()]
        # torch's version counter misses changes made through `.data`, so compare a few values too.
        rows = (each.detach().numpy()[(0,) * (each.ndim - 1)] for each in network.parameters())
        self._samples = [row[:_SAMPLED_WEIGHTS] for row in rows]
        self._state = self._read()

    def is_current(self) -> bool:
        return self._read() == self._state

    def _read(self) -> list[Any]:
        state: list[Any] = [each.tobytes() for each in self._samples]
        for weight in self._weights:
            state += weight.data_ptr(), weight._version
        for module in self._modules:
            own = vars(module)
            state += own["training"], id(own.get("forward")), *own["_modules"].values()
            state += *own["_forward_hooks"], *own["_forward_pre_hooks"]
            state += map(id, own["_parameters"].values())
        return state
