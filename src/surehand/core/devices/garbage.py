"""Keeps Python's garbage collector from slowing a model's load."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Collect less often inside the block, and keep any threshold that the block sets itself.

    Importing torch and transformers makes many objects that stay. At the usual threshold, the
    collector goes through them again and again, for a tenth of the load's time.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _OBJECTS_BETWEEN_COLLECTIONS:  # Another thread may be loading too.
        yield
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(usual)
