"""Refuses the keys of an item that its sender meant to have an effect, but that would have none.

Any other extra key, such as "id", is ignored, so that callers can send their records as they are.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cache
from itertools import islice
from typing import Any

from surehand.core.errors import InvalidInput, nearest, quote
from surehand.core.schema.signature import Signature, withheld_parameters
from surehand.models.base import is_built_in

_SYNONYMS = dict.fromkeys(("text_b", "text2", "text_2"), "text_pair")
# Comparing names is slow, and an item may have any number of keys.
_MAX_KEYS_COMPARED = 100


def check_keys(handler: Any, item: Mapping[str, Any], read: Collection[str]) -> None:
    """Refuse a parameter that was put in the item, or a misspelling of a key in `read`."""
    extra = item.keys() - read
    # A user's `preprocess` may read keys of its own.
    if not extra or handler._overrides("preprocess"):
        return
    cls = next(filter(is_built_in, type(handler).__mro__))
    for name in sorted(extra & _parameters(cls, withheld_parameters(handler))):
        raise InvalidInput(
            f'{quote(name)} has no effect inside an item. Send {{"instances": [...], '
            '"parameters": {...}}'
        )
    check_spelling(item, read)


@cache
def _parameters(cls: type, withheld: frozenset[str]) -> frozenset[str]:
    return Signature(cls, withheld).interface.parameters | {"parameters"}


def check_spelling(item: Mapping[str, Any], read: Collection[str]) -> None:
    """Refuse an extra key that is close to a key in `read` which the item lacks."""
    absent = [name for name in read if name not in item]
    for key in islice((key for key in item if key not in read), _MAX_KEYS_COMPARED):
        swapped = next((name for name in absent if sorted(name) == sorted(str(key)[:100])), None)
        meant = _SYNONYMS.get(key) or swapped or nearest(str(key), absent, cutoff=0.88)
        if meant in absent:
            raise InvalidInput(f'unknown key {quote(key)}. Did you mean "{meant}"?')
