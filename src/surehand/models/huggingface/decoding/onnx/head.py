"""The language modelling head, which scores every token of the vocabulary.

A small model spends up to half of a step reading the head's weights. Greedy decoding needs only the
best token, so int8 weights first rule out all but a few, and float32 decides between those.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from surehand.core.acceleration.onnx_graph import Graph
from surehand.core.logs import logger
from surehand.models.huggingface.decoding.passes import Row

_MAX_CANDIDATES = 512  # With more than this for a row, the whole product is quicker.
_MIN_SMOOTHING = 1e-3
_PROBE_ROWS = (1, 8)  # ONNX Runtime may use different kernels for one row and for several.


class Head:
    def __init__(self, layer: Any, norm: Any, is_int8: bool) -> None:
        """`norm` is the layer that makes the head's input."""
        graph = Graph(is_int8)
        self._logits = graph.session(graph.linear(graph.input("hidden"), layer))
        self._layer = layer
        self._bounds = None if is_int8 or layer.bias is not None else _build_bounds(layer, norm)
        if self._bounds and not all(map(self._bounds_hold, _PROBE_ROWS)):
            logger.warning("Scoring every token in float32, because int8 gives wrong results here.")
            self._bounds = None

    def run(self, hidden: Any, rows: list[Row]) -> torch.Tensor:
        """Return the rows' logits. If no row needs them, it may return the best tokens instead."""
        if self._bounds and not any(row.needs_logits for row in rows):
            weight, bounds = self._weight(), _run(self._bounds, hidden)
            tokens = [_best_token(weight, *each) for each in zip(hidden, bounds)]
            if None not in tokens:
                return torch.tensor(tokens)
        return torch.from_numpy(_run(self._logits, hidden))

    def _weight(self) -> Any:
        """Get a new view for each call, because torch may move the weights."""
        return self._layer.weight.detach().numpy()

    def _bounds_hold(self, rows: int) -> bool:
        hidden = self._weight()[:rows]
        return bool((_run(self._bounds, hidden) >= _run(self._logits, hidden)).all())


def _best_token(weight: Any, hidden: Any, bounds: Any) -> int | None:
    """Return the token with the highest logit, or None if the bounds do not narrow the choice.

    A token whose upper bound is below another token's logit cannot be the best.
    """
    candidates = np.flatnonzero(bounds >= weight[bounds.argmax()] @ hidden)
    if not 0 < len(candidates) <= _MAX_CANDIDATES:  # A NaN leaves none.
        return None
    # Unlike `@`, einsum never starts NumPy's threads, which would compete for the cores.
    return int(candidates[np.einsum("ij,j->i", weight[candidates], hidden).argmax()])


def _run(session: Any, hidden: Any) -> Any:
    return session.run(None, {"hidden": hidden})[0]


def _build_bounds(layer: Any, norm: Any) -> Any:
    # The norm scales a few channels far more than the rest, which loosens the bounds. Smoothing by
    # the square root of each scale shares that unevenness between the inputs and the weights.
    smoothing = norm.weight.detach().abs().sqrt().clamp_min(_MIN_SMOOTHING)
    graph = Graph(is_int8=True)
    bounds = graph.upper_bounds(graph.input("hidden"), layer.weight.detach(), smoothing)
    return graph.session(bounds)
