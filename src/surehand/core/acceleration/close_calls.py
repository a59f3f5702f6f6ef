"""Finds the items whose label a lower precision could have changed."""

from __future__ import annotations

from typing import Any


def are_close_calls(logits: Any, decision_rule: str | None, margin: float) -> Any:
    """Return whether each row's logits are within `margin` of giving a different label."""
    if decision_rule == "each" or logits.shape[-1] == 1:
        return logits.abs().amin(-1) < margin
    best = logits.topk(2).values
    return best[:, 0] - best[:, 1] < margin
