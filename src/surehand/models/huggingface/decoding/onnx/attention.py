"""Attention over a cache in an ONNX graph, and the inputs that it needs.

The tokens of all rows lie end to end. They are padded into a rectangle only for attention.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from surehand.core.acceleration.onnx_graph import Graph
from surehand.core.acceleration.onnx_sessions import CONTRIB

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
