"""The Open Inference Protocol's tensors, and their rows as items."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Callable

from surehand.core.errors import InvalidInput, TooLarge, quote
from surehand.core.protocol.limits import check_count, check_item_count
from surehand.core.schema.raw import STRUCT_CODES, LooseBytes, LooseText, TensorRow, unpack
from surehand.core.schema.text import MAX_OBJECTS
from surehand.core.settings import Settings

MAX_RANK = 16
PIECE = 1 << 13
"""The values given to one call into C, which holds the GIL until it returns."""
_SPARE_LISTS = 10_000
_LENGTH = struct.Struct("<I")


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | list[Any]
    """The protocol's binary form, or the values."""
    parameters: dict[str, Any] = field(default_factory=dict)

    def values(self) -> list[Any]:
        return unpack(self.datatype, self.data) if isinstance(self.data, bytes) else self.data

    def binary(self) -> bytes:
        if isinstance(self.data, bytes):
            return self.data
        elements = map(element_bytes, self.data)
        return b"".join(_LENGTH.pack(len(element)) + element for element in elements)


def element_bytes(element: str | bytes) -> bytes:
    return element.encode(errors="replace") if isinstance(element, str) else element


def pack(datatype: str, values: Sequence[Any]) -> bytes | None:
    """The binary form of these numbers, or None if they are not of this datatype."""
    if len(values) > PIECE:
        return _joined(pack, datatype, values)
    if datatype == "BOOL" and not all(value in (0, 1) for value in values):
        return None
    try:
        return struct.pack(f"<{len(values)}{STRUCT_CODES[datatype]}", *values)
    except (struct.error, OverflowError, TypeError):
        return None


def _pack_as_sent(datatype: str, values: Sequence[Any]) -> bytes | None:
    if len(values) > PIECE:
        return _joined(_pack_as_sent, datatype, values)
    return pack(datatype, values) or pack(datatype, list(map(whole, values)))


def _joined(
    pack_piece: Callable[[str, Sequence[Any]], bytes | None], datatype: str, values: Sequence[Any]
) -> bytes | None:
    pieces = []
    for start in range(0, len(values), PIECE):
        piece = pack_piece(datatype, values[start : start + PIECE])
        if piece is None:
            return None
        pieces.append(piece)
    return b"".join(pieces)


def whole(value: Any) -> Any:
    """Some JSON writers have only floats, and spell 2 as 2.0."""
    return int(value) if type(value) is float and value.is_integer() else value


def items_of(inputs: Sequence[Tensor], settings: Settings) -> list[Any]:
    """Item i is row i of the input or, with several inputs, a dict of their rows by name."""
    if not inputs:
        raise InvalidInput('"inputs" is empty. Send at least one tensor')
    check_count("inputs", len(inputs))
    columns: dict[str, list[Any]] = {}
    try:
        for tensor in inputs:
            _check_shape(tensor.shape, settings)
            if tensor.shape[0] != inputs[0].shape[0]:
                raise InvalidInput(
                    f"it has {tensor.shape[0]} rows and the first input has {inputs[0].shape[0]}. "
                    "Give every input one row for each item"
                )
        _check_objects_implied(inputs, settings)
        for tensor in inputs:
            if tensor.name in columns:
                raise InvalidInput("the name is used twice")
            columns[tensor.name] = _rows(tensor)
    except InvalidInput as error:
        raise InvalidInput(f"input {quote(tensor.name)}: {error}") from None
    if len(inputs) == 1:
        return columns[inputs[0].name]
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


def is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def check_rank(rank: int) -> None:
    if not 0 < rank <= MAX_RANK:
        raise InvalidInput(f"shape must have 1 to {MAX_RANK} sizes, the first counting the items")


def _check_shape(shape: Sequence[Any], settings: Settings) -> None:
    check_rank(len(shape))
    if not all(map(is_size, shape)):
        raise InvalidInput("shape must hold whole numbers of 0 or more")
    check_item_count(shape[0], settings)
    # No data backs the other sizes of an empty tensor, and numpy still multiplies them.
    if 0 in shape and math.prod(filter(None, shape)) > 2**48:
        raise TooLarge("the shape is too large for an array, even an empty one. Send smaller sizes")


def _check_objects_implied(inputs: Sequence[Tensor], settings: Settings) -> None:
    rows, objects, hollow_lists = inputs[0].shape[0], 0, 0
    for tensor in inputs:
        *lists, values = accumulate(tensor.shape, operator.mul)
        objects += max(rows, values) if tensor.datatype == "BYTES" else rows
        # Sizes of 0 and 1 cost a sender nothing, yet each becomes a list for every value before it.
        hollow_lists += max(0, sum(lists) - 2 * values)
    if hollow_lists > MAX_RANK * rows + _SPARE_LISTS:
        raise TooLarge("the shape is mostly sizes of 0 or 1. Leave those out")
    if objects > MAX_OBJECTS and objects > settings.max_items:
        raise TooLarge(
            f"the inputs have more than {MAX_OBJECTS:,} rows and BYTES elements between them. "
            "Split the request, or join columns of numbers into one input"
        )


def _rows(tensor: Tensor) -> list[Any]:
    datatype, (count, *row_shape) = tensor.datatype, tensor.shape
    size = math.prod(tensor.shape)
    data: bytes | list[Any]
    if datatype == "BYTES":
        data = _elements(tensor.data, size)
    elif datatype in STRUCT_CODES:
        data = _numbers(tensor.data, datatype, size)
    else:
        known = ", ".join([*STRUCT_CODES, "BYTES"])
        raise InvalidInput(f"unknown datatype {quote(datatype)}. Use one of {known}")
    if datatype == "BYTES" and not row_shape:
        return list(data)
    step, shape = len(data) // max(count, 1), tuple(row_shape)
    return [TensorRow(datatype, shape, data[row * step : (row + 1) * step]) for row in range(count)]


def _flat(values: list[Any], size: int) -> list[Any]:
    while values and all(type(value) is list for value in values):
        if len(set(map(len, values))) > 1:
            raise InvalidInput("the rows of data differ in length")
        rows, values = values, []
        for row in rows:
            values += row
    if len(values) != size:
        raise InvalidInput(f"its shape needs {size:,} values, and data has {len(values):,}")
    return values


def _numbers(data: bytes | list[Any], datatype: str, size: int) -> bytes:
    packed = data if isinstance(data, bytes) else _pack_as_sent(datatype, _flat(data, size))
    if packed is None:
        raise InvalidInput(f"data holds a value that is not {datatype}")
    needed = size * struct.calcsize("<" + STRUCT_CODES[datatype])
    if len(packed) != needed:
        raise InvalidInput(f"its shape needs {needed:,} bytes, and it has {len(packed):,}")
    return packed


def _elements(data: bytes | list[Any], size: int) -> list[Any]:
    values = _flat(_split(data, size) if isinstance(data, bytes) else data, size)
    loose: dict[type, Any] = {str: LooseText, bytes: LooseBytes}
    return [loose[type(value)](value) if type(value) in loose else value for value in values]


def _split(data: bytes, size: int) -> list[bytes]:
    elements: list[bytes] = []
    start = 0
    while start + _LENGTH.size <= len(data) and len(elements) < size:
        length = _LENGTH.unpack_from(data, start)[0]
        start += _LENGTH.size + length
        elements.append(data[start - length : start])
    if start != len(data):
        raise InvalidInput(f"expected {size:,} elements, each a 4-byte length and then its bytes")
    return elements
