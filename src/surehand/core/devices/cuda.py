"""Finds errors in CUDA kernels, which run after the call that launched them has returned."""

from __future__ import annotations

import sys


def synchronize() -> None:
    """Wait for the current GPU's kernels, and raise their error, if this process uses CUDA."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        cuda.synchronize()


def cuda_is_broken() -> bool:
    """After a device-side assert or an illegal access, every CUDA call in the process fails."""
    try:
        synchronize()
    except RuntimeError:
        return True
    return False
