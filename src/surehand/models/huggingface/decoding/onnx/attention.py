"""Attention over a cache in an ONNX graph, and the calls of a graph that has it.

The tokens of all rows lie end to end. They are padded into a rectangle only for attention.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from surehand.core.acceleration.onnx_graph import CONTRIB, Graph
from surehand.models.huggingface.decoding.onnx.caches import Array

PROMPT_PADDING = 96
"""Only attention reads padding, so prompts of very different lengths can share a pass."""


def embedded(stack: Any, chunks: list[list[int]]) -> Any:
    """Look the tokens up in torch's own table, so that the graph needs no copy of it."""
    table = stack.embed_tokens.weight.detach().numpy()
    return table[[token for chunk in chunks for token in chunk]]


def padded(graph: Graph, rows: str) -> str:
    return graph.add("Gather", rows, graph.input("tokens_by_row", np.int64))


def unpadded(graph: Graph, rectangle: str) -> str:
    return graph.add("GatherND", rectangle, graph.input("places", np.int64))


def padding_inputs(counts: list[int]) -> dict[str, Any]:
    """Return what `padded` and `unpadded` need for rows with these numbers of tokens."""
    is_token = np.arange(max(counts)) < np.array(counts)[:, None]
    # Padding repeats the row's last token, so that no other row's NaN can reach it.
    tokens_by_row = is_token.cumsum().reshape(is_token.shape) - 1
    return {"tokens_by_row": tokens_by_row, "places": np.argwhere(is_token)}


def attend(
    graph: Graph,
    cache: str,
    layer: int,
    parts: list[str],
    rotary: tuple[str, str] = ("", ""),
    bias: str = "",
    **attributes: Any,
) -> str:
    """Add keys and values to the cache, and attend causally to all that it then holds.

    `parts` has the padded queries, keys and values, either apart or side by side in one tensor.
    """
    pasts = [graph.input(f"{cache}.{2 * layer + each}") for each in (0, 1)]
    lengths = [graph.input(f"{cache}.{name}", np.int32) for name in ("last", "width")]
    skipped = [""] * (3 - len(parts))
    position_ids_and_bias = ["", bias] if bias else []
    inputs = [*parts, *skipped, *pasts, *lengths, *rotary, *position_ids_and_bias]
    presents = [f"{name}.out" for name in pasts]
    return graph.add(
        "GroupQueryAttention", *inputs, more_outputs=presents, domain=CONTRIB, **attributes
    )


def length_inputs(cache: str, lengths: list[int]) -> dict[str, Any]:
    """`lengths` counts each row's tokens, with those that the pass adds."""
    return {
        f"{cache}.last": np.array(lengths, np.int32) - 1,
        f"{cache}.width": np.array(max(lengths), np.int32),
    }


class CachedSession:
    """Runs a graph on caches that it changes in place."""

    def __init__(self, session: Any) -> None:
        self._session, self._binding = session, session.io_binding()
        self._output = session.get_outputs()[0].name
        self._bound: dict[str, Any] = {}

    def run(self, inputs: dict[str, Any], caches: dict[str, Array], shape: Any) -> torch.Tensor:
        """Return the graph's output, which must have this shape."""
        binding, output = self._binding, torch.empty(shape, dtype=torch.float32)
        # The binding holds only addresses, so these arrays must last until the run has ended.
        arrays = {name: np.require(each, requirements="C") for name, each in inputs.items()}
        for name, array in arrays.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(self._output, "cpu", 0, np.float32, shape, output.data_ptr())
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
