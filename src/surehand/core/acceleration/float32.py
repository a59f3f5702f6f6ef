"""Runs an accelerated model on its own float32 weights, for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from surehand.core.acceleration.tf32 import full_float32

wants_float32: ContextVar[bool] = ContextVar("wants_float32", default=False)
"""While this is true, every accelerated module runs its original, if it has kept that."""


@contextmanager
def in_float32() -> Iterator[None]:
    """Skip the accelerated copies and TF32 inside the block."""
    token = wants_float32.set(True)
    try:
        with full_float32():
            yield
    finally:
        wants_float32.reset(token)
