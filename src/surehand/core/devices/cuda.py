"""Finds errors in CUDA kernels, which run after the call that launched them has returned."""

from __future__ import annotations

import sys


def cuda_is_broken() -> bool:
    """After a device-side assert or an illegal access, every CUDA call in the process fails."""
    torch = sys.modules.get("torch")
    if not torch or not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
