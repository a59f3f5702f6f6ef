"""Putting a loaded model on its device."""

from __future__ import annotations

import sys
from typing import Any, TypeVar

_Model = TypeVar("_Model")


def place(model: _Model, device: str) -> _Model:
    """Move the torch modules of `model` to `device`, set them to eval mode, and return `model`."""
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        model.to(device).eval()
    elif isinstance(model, (dict, list, tuple)):
        parts: Any = model.values() if isinstance(model, dict) else model
        for part in parts:
            place(part, device)
    return model
