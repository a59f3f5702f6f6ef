"""Writes a vector of floats as JSON, with the same bytes as `json` but several times as fast.

`json` takes about a microsecond for each number, which is a tenth of a small embedder's work.
"""

from __future__ import annotations

import sys
from functools import cache
from typing import Any, Callable

_MIN_LENGTH = 32  # For fewer numbers, numpy's calls cost more than they save.
# Outside this range Python writes an exponent, which pydantic spells in another way.
_SMALLEST_PLAIN, _FIRST_TOO_LARGE = 1e-4, 1e16


def is_vector(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if not numpy or type(value) is not numpy.ndarray:
        return False
    return bool(value.ndim == 1 and value.dtype.kind == "f" and value.size >= _MIN_LENGTH)


def dump_vector(vector: Any) -> bytes | None:
    """Return None if `json` must write it: it holds NaN or infinity, or pydantic is missing."""
    numpy, write = sys.modules["numpy"], _writer()
    if not write or not numpy.isfinite(vector).all():
        return None
    wide = vector.astype(float)
    numbers, sizes = wide.tolist(), abs(wide)
    has_exponent = ((sizes < _SMALLEST_PLAIN) & (sizes > 0)) | (sizes >= _FIRST_TOO_LARGE)
    text = write(numbers)
    if not has_exponent.any():
        return text
    written = text[1:-1].split(b",")
    for at in has_exponent.nonzero()[0].tolist():
        written[at] = b"%r" % numbers[at]
    return b"[%b]" % b",".join(written)


@cache
def _writer() -> Callable[[list[float]], bytes] | None:
    """The built-in server always has pydantic 2. A TorchServe worker may not."""
    try:
        from pydantic import TypeAdapter
    except (ImportError, SystemError):  # The second is for a pydantic-core of another version.
        return None
    return TypeAdapter(list[float]).dump_json
