"""Answers as the Open Inference Protocol's output tensors."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import Any

from surehand.core.protocol.messages import JSON, dump_json
from surehand.core.protocol.tensors import Tensor, pack
from surehand.core.schema.outputs import ANY_OUTPUT, SOLE_OUTPUT
from surehand.core.schema.raw import datatype_of


def outputs_of(answers: list[Any], declared: Mapping[str, str]) -> list[Tensor]:
    """One output for each key of dict answers, else one named `predictions`."""
    names = list(dict.fromkeys(chain.from_iterable(answers))) if _all(answers, dict) else []
    if not answers:
        names = [name for name in declared if name != ANY_OUTPUT]
    if not names:
        return [_tensor(SOLE_OUTPUT, answers, declared.get(SOLE_OUTPUT))]
    if len(names) * len(answers) > 1000 + 100 * sum(map(len, answers)):
        # Keys that are data, such as words, would make a table that is nearly all nulls.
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
    if not _all(leaves, bool, int, float):
        return None
    found = "BOOL" if _all(leaves, bool) else "INT64" if _all(leaves, bool, int) else "FP64"
    # An annotation that the answers do not fit is passed over rather than made to lose data.
    for datatype in (declared, found):
        packed = pack(datatype, leaves) if datatype and datatype != "BYTES" else None
        if datatype and packed is not None:
            return Tensor(name, datatype, shape, packed)
    return None
