"""The Open Inference Protocol (v2): input tensors to items, and answers to output tensors.

Both HTTP and gRPC use this module.
"""

from __future__ import annotations

import math
import operator
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, Callable, TypeVar

from surehand.core.errors import InvalidInput, TooLarge, quote, suggest
from surehand.core.protocol import bfloat16, on_error
from surehand.core.protocol.messages import (
    JSON,
    DecodedRequest,
    check_count,
    check_item_count,
    dump_json,
)
from surehand.core.response import Response
from surehand.core.schema.raw import (
    STRUCT_CODES,
    LooseBytes,
    LooseText,
    TensorRow,
    datatype_of,
    unpack,
)
from surehand.core.schema.signature import ANY_OUTPUT, SOLE_OUTPUT, Interface
from surehand.core.schema.text import MAX_OBJECTS
from surehand.core.settings import Settings

# tritonclient, MLServer's codecs and KServe's clients add these parameters by themselves.
_CLIENT_PARAMETERS = frozenset(
    {"binary_data_output", "content_type", "headers", "priority", "timeout"}
    | {"sequence_id", "sequence_start", "sequence_end", "triton_enable_empty_final_response"}
)
_Reply = TypeVar("_Reply")

MAX_RANK = 16
PIECE = 1 << 13
"""The number of values packed in one call, since `struct` holds the GIL until it returns."""
_SPARE_LISTS = 10_000
_LENGTH = struct.Struct("<I")
# KServe's and Triton's examples ask for a model's first output by names like these.
_FIRST_OUTPUT = re.compile(r"output[-_]{0,2}0?", re.IGNORECASE)


@dataclass
class ModelMetadata:
    """What the wire formats need to know of the model that they serve."""

    name: str
    settings: Settings
    interface: Interface


def decode_tensors(
    inputs: Sequence[Tensor],
    parameters: Mapping[str, Any],
    wanted: Sequence[str],
    model: ModelMetadata,
    write: Callable[[list[Tensor]], _Reply],
) -> DecodedRequest[_Reply]:
    check_count("outputs", len(wanted))
    check_count("parameters", len(parameters))
    on_error.check_not_among(parameters, model.interface)
    ignored = _CLIENT_PARAMETERS - model.interface.parameters

    def reply(answers: list[Any]) -> _Reply:
        made = outputs_of(answers, model.interface.outputs)
        if not wanted:
            return write(made)
        outputs = {each.name: each for each in made}
        for name in wanted:
            if len(made) == 1 and _FIRST_OUTPUT.fullmatch(name):
                outputs[name] = replace(made[0], name=name)
            elif name not in outputs and answers:
                raise InvalidInput(f"unknown output {quote(name)}. {suggest(name, outputs)}")
        return write([outputs[name] for name in dict.fromkeys(wanted) if name in outputs])

    return DecodedRequest(
        items_of(inputs, model.settings),
        {name: value for name, value in parameters.items() if name not in ignored},
        "rows[{}]",
        reply,
    )


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    shape: Sequence[int]
    data: bytes | list[Any]
    """The data in the protocol's binary form, or as a list of values."""
    parameters: dict[str, Any] = field(default_factory=dict)

    def values(self) -> list[Any]:
        if not isinstance(self.data, bytes):
            return self.data
        if self.datatype == "BF16":
            return unpack("FP32", bfloat16.to_float32(self.data))
        return unpack(self.datatype, self.data)

    def binary(self) -> bytes:
        if isinstance(self.data, bytes):
            return self.data
        elements = map(element_bytes, self.data)
        return b"".join(_LENGTH.pack(len(element)) + element for element in elements)


def element_bytes(element: str | bytes | Response) -> bytes:
    if isinstance(element, Response):
        return element.content
    return element.encode(errors="replace") if isinstance(element, str) else element


def pack(datatype: str, values: Sequence[Any]) -> bytes | None:
    """Pack numbers into the binary form. Return None if they do not fit the datatype."""
    if len(values) > PIECE:
        return _joined(pack, datatype, values)
    if datatype == "BF16":
        wide = pack("FP32", values)
        return None if wide is None else bfloat16.from_float32(wide)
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
    """Turn 2.0 into 2, because some JSON writers have only floats."""
    return int(value) if type(value) is float and value.is_integer() else value


def items_of(inputs: Sequence[Tensor], settings: Settings) -> list[Any]:
    """Item i is row i of the input or, with several inputs, a dict of their rows by name."""
    if not inputs:
        raise InvalidInput('"inputs" is empty. Send at least one tensor')
    check_count("inputs", len(inputs))
    inputs = [_with_row_count(tensor, settings) for tensor in inputs]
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


def _with_row_count(tensor: Tensor, settings: Settings) -> Tensor:
    """A scalar is one row. KServe's examples send a list of texts or files with the shape [-1]."""
    if not tensor.shape:
        return replace(tensor, shape=[1])
    if tensor.datatype != "BYTES" or list(tensor.shape) != [-1]:
        return tensor
    if isinstance(tensor.data, bytes):
        return replace(tensor, shape=[len(_split(tensor.data, settings.max_items + 1)[0])])
    return replace(tensor, shape=[len(tensor.data)])


def is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise InvalidInput(f"shape may have up to {MAX_RANK} sizes, the first counting the items")


def _check_shape(shape: Sequence[Any], settings: Settings) -> None:
    check_rank(len(shape))
    if not all(map(is_size, shape)):
        raise InvalidInput("shape must hold whole numbers of 0 or more")
    check_item_count(shape[0], settings)
    # An empty tensor can claim any other sizes, and numpy overflows when it multiplies them.
    if 0 in shape and math.prod(filter(None, shape)) > 2**48:
        raise TooLarge("the shape is too large for an array, even an empty one. Send smaller sizes")


def _check_objects_implied(inputs: Sequence[Tensor], settings: Settings) -> None:
    rows, objects, excess_lists = inputs[0].shape[0], 0, 0
    for tensor in inputs:
        *lists, values = accumulate(tensor.shape, operator.mul)
        objects += max(rows, values) if tensor.datatype == "BYTES" else rows
        # A size of 0 or 1 adds no data to the request, but it adds a level of lists in memory.
        excess_lists += max(0, sum(lists) - 2 * values)
    if excess_lists > MAX_RANK * rows + _SPARE_LISTS:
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
    elif datatype == "BF16":
        datatype, data = "FP32", bfloat16.to_float32(_numbers(tensor.data, datatype, size))
    else:
        known = ", ".join([*STRUCT_CODES, "BF16", "BYTES"])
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
    needed = size * (2 if datatype == "BF16" else struct.calcsize("<" + STRUCT_CODES[datatype]))
    if len(packed) != needed:
        raise InvalidInput(f"its shape needs {needed:,} bytes, and it has {len(packed):,}")
    return packed


def _elements(data: bytes | list[Any], size: int) -> list[Any]:
    if isinstance(data, bytes):
        data, is_whole = _split(data, size)
        if not is_whole:
            raise InvalidInput(
                f"expected {size:,} elements, each a 4-byte length and then its bytes"
            )
    values = _flat(data, size)
    loose: dict[type, Any] = {str: LooseText, bytes: LooseBytes}
    return [loose[type(value)](value) if type(value) in loose else value for value in values]


def _split(data: bytes, size: int) -> tuple[list[bytes], bool]:
    """Return up to `size` elements, and whether they account for exactly all of the data."""
    elements: list[bytes] = []
    start = 0
    while start + _LENGTH.size <= len(data) and len(elements) < size:
        length = _LENGTH.unpack_from(data, start)[0]
        start += _LENGTH.size + length
        elements.append(data[start - length : start])
    return elements, start == len(data)


def outputs_of(answers: list[Any], declared: Mapping[str, str]) -> list[Tensor]:
    """Make one output for each key of dict answers, or else one output named `predictions`."""
    names = list(dict.fromkeys(chain.from_iterable(answers))) if _all(answers, dict) else []
    if not answers:
        names = [name for name in declared if name != ANY_OUTPUT]
    if not names:
        return [_tensor(SOLE_OUTPUT, answers, declared.get(SOLE_OUTPUT))]
    if len(names) * len(answers) > 1000 + 100 * sum(map(len, answers)):
        # When the keys are data, such as words, one output for each would be nearly all nulls.
        return [json_tensor(SOLE_OUTPUT, [len(answers)], answers)]
    return [
        _tensor(
            name, [each.get(name) for each in answers], declared.get(name, declared.get(ANY_OUTPUT))
        )
        for name in names
    ]


def json_tensor(name: str, shape: Any, values: list[Any]) -> Tensor:
    texts = [dump_json(value).decode() for value in values]
    return Tensor(name, "BYTES", shape, texts, {"content_type": JSON})


def _all(values: list[Any], *kinds: type) -> bool:
    return set(map(type, values)) <= set(kinds)


def _tensor(name: str, column: list[Any], declared: str | None) -> Tensor:
    if not column:
        datatype = declared or "BYTES"
        return Tensor(name, datatype, [0], [] if datatype == "BYTES" else b"")
    shape, leaves = [len(column)], column
    while leaves and _all(leaves, list) and len(set(map(len, leaves))) == 1:
        shape.append(len(leaves[0]))
        leaves = list(chain.from_iterable(leaves))
    if leaves and all(hasattr(leaf, "dtype") for leaf in leaves):
        if len({leaf.shape for leaf in leaves}) > 1:
            return json_tensor(name, [len(column)], column)
        shape += leaves[0].shape
        dtypes = {leaf.dtype for leaf in leaves}
        own = datatype_of(leaves[0].dtype) if len(dtypes) == 1 else None
        if own and declared in (None, own):
            little_endian = leaves[0].dtype.newbyteorder("<")
            packed = b"".join(leaf.astype(little_endian, copy=False).tobytes() for leaf in leaves)
            return Tensor(name, own, shape, packed)
        leaves = list(chain.from_iterable(leaf.ravel().tolist() for leaf in leaves))
    elif not _all(leaves, bool, int, float, str):
        leaves = [leaf.item() if getattr(leaf, "shape", None) == () else leaf for leaf in leaves]
    return _from_leaves(name, shape, leaves, declared) or json_tensor(name, [len(column)], column)


def _from_leaves(
    name: str, shape: list[int], leaves: list[Any], declared: str | None
) -> Tensor | None:
    if _all(leaves, str, bytes) and (leaves or declared in (None, "BYTES")):
        return Tensor(name, "BYTES", shape, leaves)
    if _all(leaves, Response) and len(types := {leaf.content_type for leaf in leaves}) == 1:
        return Tensor(name, "BYTES", shape, leaves, {"content_type": types.pop()})
    if not _all(leaves, bool, int, float):
        return None
    found = "BOOL" if _all(leaves, bool) else "INT64" if _all(leaves, bool, int) else "FP64"
    # If the answers do not fit the annotated datatype, use their own, so that no data is lost.
    for datatype in (declared, found):
        packed = pack(datatype, leaves) if datatype and datatype != "BYTES" else None
        if datatype and packed is not None:
            return Tensor(name, datatype, shape, packed)
    return None
