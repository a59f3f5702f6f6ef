"""Raw items, whose Python type is decided by the handler's annotation and not by the request.

Each row shows what an item becomes under each annotation.

| Item         | Unannotated  | `str`   | `bytes`    | Anything else |
|--------------|--------------|---------|------------|---------------|
| `str`        | itself       | itself  | base64     | refused       |
| `LooseText`  | `str`        | itself  | base64     | read as JSON  |
| `TextFile`   | `str`        | decoded | its bytes  | refused       |
| `LooseBytes` | `str` if UTF-8 | decoded | itself   | read as JSON  |
| `bytes`      | itself       | decoded | itself     | read as JSON  |
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from surehand.core.schema.text import decode_text

STRUCT_CODES = {
    "BOOL": "?",
    "UINT8": "B",
    "UINT16": "H",
    "UINT32": "I",
    "UINT64": "Q",
    "INT8": "b",
    "INT16": "h",
    "INT32": "i",
    "INT64": "q",
    "FP16": "e",
    "FP32": "f",
    "FP64": "d",
}
"""The Open Inference Protocol's fixed-size datatypes. numpy reads the same codes."""

SCALAR_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


class LooseText(str):
    """Text from a form field, a parameter or a BYTES element, which may spell another type."""

    __slots__ = ()


class LooseBytes(bytes):
    """A BYTES element in binary form, which may hold text."""

    __slots__ = ()


class Form(dict[str, Any]):
    """A form's fields. It acts as a dict, and its type lets an error say that a form was sent."""

    __slots__ = ()


@dataclass(frozen=True)
class TextFile:
    """A body or upload labelled `text/*`."""

    content: bytes
    charset: str | None = None


@dataclass(frozen=True)
class TensorRow:
    """One row of a tensor: packed little-endian numbers, or a flat list of BYTES elements."""

    datatype: str
    shape: tuple[int, ...]
    data: bytes | list[Any]

    def flat(self) -> list[Any]:
        return unpack(self.datatype, self.data) if isinstance(self.data, bytes) else self.data

    def nested(self) -> Any:
        return _nest(self.flat(), self.shape)


def unpack(datatype: str, packed: bytes) -> list[Any]:
    code = STRUCT_CODES[datatype]
    return list(struct.unpack(f"<{len(packed) // struct.calcsize('<' + code)}{code}", packed))


def datatype_of(dtype: Any) -> str | None:
    """Return the protocol's name for a numpy dtype, or None if it has none."""
    if dtype.kind == "b":
        return "BOOL"
    name = {"i": "INT", "u": "UINT", "f": "FP"}.get(dtype.kind, "") + str(dtype.itemsize * 8)
    return name if name in STRUCT_CODES else None


def cast_if_it_fits(array: Any, dtype: Any) -> Any:
    """Cast an array, or return None if a float would overflow or any other number would change."""
    if array.dtype == dtype:
        return array
    numpy = sys.modules["numpy"]
    with numpy.errstate(all="ignore"):
        cast = array.astype(dtype)
    kept = numpy.isinf(cast) == numpy.isinf(array) if dtype.kind == "f" else cast == array
    return cast if kept.all() else None


def _nest(flat: list[Any], shape: Sequence[int]) -> Any:
    if not shape:
        return flat[0]
    if len(shape) == 1:
        return list(flat)
    step = len(flat) // shape[0] if shape[0] else 0
    return [_nest(flat[row * step : (row + 1) * step], shape[1:]) for row in range(shape[0])]


def to_python(item: Any) -> Any:
    """Convert a raw item to ordinary Python values, in new containers that a handler may change."""
    kind = type(item)
    if kind in SCALAR_TYPES:
        return item
    if kind is list:
        return [each if type(each) in SCALAR_TYPES else to_python(each) for each in item]
    if kind is dict or kind is Form:
        return {key: to_python(each) for key, each in item.items()}
    if kind is LooseText:
        return str(item)
    if kind is LooseBytes:
        try:
            return item.decode()
        except UnicodeDecodeError:
            return bytes(item)
    if kind is TextFile:
        return decode_text(item.content, item.charset)
    if kind is TensorRow:
        return to_python(item.nested())
    return item
