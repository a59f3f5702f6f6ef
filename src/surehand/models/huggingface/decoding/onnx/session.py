"""Runs a graph on caches that it changes in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from surehand.models.huggingface.decoding.onnx.caches import Array


class CachedSession:
    def __init__(self, session: Any) -> None:
        self._session, self._binding = session, session.io_binding()
        self._output = session.get_outputs()[0].name
        self._bound: dict[str, Any] = {}

    def run(self, inputs: dict[str, Any], caches: dict[str, Array], shape: Any) -> Any:
        """Return the graph's output, which must have this shape."""
        binding, output = self._binding, np.empty(shape, np.float32)
        # The binding holds only addresses, so these arrays must last until the run has ended.
        arrays = {name: np.require(each, requirements="C") for name, each in inputs.items()}
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(self._output, "cpu", 0, np.float32, shape, output.ctypes.data)
        for name, array in caches.items():
            self._bind_cache(name, array)
        self._session.run_with_iobinding(binding)
        return output

    def _bind_cache(self, cache: str, array: Array) -> None:
        start, stride, shape = array.ctypes.data, array.strides[0], array.shape[1:]
        if self._bound.get(cache) == (start, stride, shape):  # As in most steps.
            return
        self._bound.pop(cache, None)
        for index in range(len(array)):
            place = "cpu", 0, np.float32, shape, start + index * stride
            self._binding.bind_input(f"{cache}.{index}", *place)
            self._binding.bind_output(f"{cache}.{index}.out", *place)
        self._bound[cache] = start, stride, shape
