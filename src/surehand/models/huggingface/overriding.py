"""Overrides an attribute of one of transformers' objects for the length of a call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute inside the block, and then put back any that was there."""
    attributes = vars(owner)
    saved = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(saved)
