"""Works out whether an ONNX model has a batch dimension, and whether items may share a call.

A file does not record either. So the graph is searched for operators that mix rows, and random
rows are run alone and together. Items share a call only if neither test finds a dependence.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np

from surehand.models.arrays import InputSpec

Outputs = dict[str, Any]
Run = Callable[[Mapping[str, np.ndarray]], Outputs]

# The size of what these return depends on the values, so a trial cannot predict it.
_SIZED_BY_VALUES = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# These may mix rows only for some values, or only slightly, which a trial would miss.
_MAY_MIX_ROWS = {
    *_SIZED_BY_VALUES,
    *("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul"),
    *("If", "Loop", "StringNormalizer", "StringSplit", "Tokenizer"),
}
_MAX_AXES = 8
_PROBE_ROWS = 5
_PROBE_SIZES = (8, 3, 64)
"""The sizes to try for dynamic dimensions. They suit tokens, colour channels and pixels."""
_MAX_PROBE_ELEMENTS = 2**22


@dataclass(frozen=True)
class Batching:
    size: int | None
    """The number of rows that a call must have, if the file fixes it."""
    split: frozenset[str]
    """The outputs that have a row for each item. An item gets the whole of any other."""
    why_alone: str | None
    """Why each item needs a call of its own, or None if items may share one."""
    example: dict[str, np.ndarray] | None
    """An item that the model accepted."""


def find_batching(
    graph: Any, inputs: Sequence[InputSpec], outputs: Sequence[Any], size: int | None, run: Run
) -> Batching:
    """`graph` is an onnx ModelProto, and `outputs` are as onnxruntime describes them."""
    nodes = [node for each in (graph.graph, *graph.functions) for node in _nodes_of(each)]
    rows, alone = _run_alone(inputs, size or 1, run)
    together = _run_together(rows, size, run) if alone and size != 1 else None
    counted = [(size or 1, each) for each in alone]
    counted += [(size or _PROBE_ROWS, together)] if together else []
    is_sized_by_values = any(node.op_type in _SIZED_BY_VALUES for node in nodes)
    constants = _integer_constants(graph, nodes)
    symbols = _batch_symbols(graph) | {size or 1}

    def has_rows(output: Any) -> bool:
        first = output.shape[0] if output.shape else "absent"
        is_declared = first in symbols or output.type.startswith("seq(map")
        if not counted:
            return is_declared or (first is None and not is_sized_by_values)
        is_seen = all(count_rows(answer[output.name]) == count for count, answer in counted)
        return is_seen and (is_declared or not is_sized_by_values)

    split = frozenset(each.name for each in outputs if has_rows(each))
    reason: str | None
    if size == 1:
        reason = "its batch size is fixed at 1"
    elif whole := [each.name for each in outputs if each.name not in split]:
        reason = f"its output {whole[0]} has no row for each item"
    elif mixing := next((node for node in nodes if _may_mix_rows(node, constants)), None):
        reason = f"its {mixing.op_type} operator may mix the rows of different items"
    elif not together:
        reason = "it refused a batch of random rows"
    else:
        reason = _compare(alone, together, size)
    example = {name: each[0, ...] for name, each in rows.items()} if alone else None
    return Batching(size, split, reason, example)


def count_rows(output: Any) -> int | None:
    """Return the size of an output's first dimension, or the one that a list's tensors share."""
    if isinstance(output, np.ndarray):
        return len(output) if output.ndim else None
    if not isinstance(output, list):
        return None
    if all(isinstance(each, dict) for each in output):  # ZipMap gives a dict for each row.
        return len(output)
    counts = set(map(count_rows, output))
    return counts.pop() if len(counts) == 1 else None


def row_of(output: Any, index: int) -> Any:
    if isinstance(output, list) and isinstance(output[0], np.ndarray):
        return [each[index] for each in output]
    return output[index]


def _nodes_of(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes_of(attribute.g)


def _batch_symbols(model: Any) -> set[object]:
    shapes = (each.type.tensor_type.shape.dim for each in model.graph.input)
    return {shape[0].dim_param for shape in shapes if shape and shape[0].dim_param}


def _integer_constants(model: Any, nodes: Sequence[Any]) -> dict[str, list[int]]:
    """Return the short lists of integers that the file holds, such as an operator's axes."""
    from onnx import TensorProto, numpy_helper

    given = {node.output[0]: node.attribute[0] for node in nodes if node.op_type == "Constant"}
    tensors = {each.name: each for each in model.graph.initializer}
    tensors |= {name: each.t for name, each in given.items()}
    return {name: list(each.ints) for name, each in given.items() if each.ints} | {
        name: numpy_helper.to_array(each).ravel().tolist()
        for name, each in tensors.items()
        if each.data_type == TensorProto.INT64
        and math.prod(each.dims) <= _MAX_AXES
        and not each.external_data
    }


def _may_mix_rows(node: Any, constants: Mapping[str, list[int]]) -> bool:
    if not node.op_type.startswith("Reduce"):
        return node.op_type in _MAY_MIX_ROWS
    axes = [axis for each in node.attribute if each.name == "axes" for axis in each.ints]
    axes += [axis for name in node.input[1:] for axis in constants.get(name, ())]
    return not axes or 0 in axes


def _run_alone(
    inputs: Sequence[InputSpec], copies: int, run: Run
) -> tuple[dict[str, np.ndarray], list[Outputs]]:
    """Return random rows that the model takes, and its outputs for each. Both may be empty."""
    for size in _PROBE_SIZES:
        shapes = [[each or size for each in spec.shape or ()] for spec in inputs]
        if sum(map(math.prod, shapes)) > _MAX_PROBE_ELEMENTS:
            continue
        random = np.random.default_rng(0)
        rows = {spec.name: _random_rows(spec, shape, random) for spec, shape in zip(inputs, shapes)}
        with suppress(Exception):  # onnxruntime's errors share no narrower base class.
            picks = ([index] * copies for index in range(_PROBE_ROWS))
            return rows, [run({name: each[pick] for name, each in rows.items()}) for pick in picks]
    return {}, []


def _run_together(rows: Mapping[str, np.ndarray], size: int | None, run: Run) -> Outputs | None:
    pick = np.arange(size or _PROBE_ROWS) % _PROBE_ROWS
    with suppress(Exception):
        return run({name: each[pick] for name, each in rows.items()})
    return None


def _random_rows(spec: InputSpec, shape: Sequence[int], random: Any) -> np.ndarray:
    dtype, full = np.dtype(spec.dtype), (_PROBE_ROWS, *shape)
    if dtype.kind == "f":
        # A tree answers alike for all rows that are far from its data, so the scales differ.
        scales = np.array([1, -1, 5, 30, 200]).reshape(-1, *[1] * len(shape))
        values = random.random(full) * scales
    elif dtype.kind == "O":
        values = random.choice(["a", "good film", "b"], full)
    else:  # Only 0 and 1 are valid both as indices and in masks.
        values = random.integers(0, 256 if dtype == np.uint8 else 2, full)
    return np.asarray(values.astype(dtype))


def _compare(alone: Sequence[Outputs], together: Outputs, size: int | None) -> str | None:
    def answer(outputs: Outputs, index: int) -> list[Any]:
        return [row_of(each, index) for each in outputs.values()]

    answers = [answer(each, 0) for each in alone]
    for index in range(size or _PROBE_ROWS):
        if not _is_close(answers[index % _PROBE_ROWS], answer(together, index)):
            return "a row's answer changed with the other rows"
    if all(_is_close(answers[0], each) for each in answers):
        return "random rows all got one answer, which proves nothing"
    return None


def _is_close(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return _is_close(np.array(list(first.values())), np.array(list(second.values())))
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_is_close, first, second))
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    tolerance = 1e-2 if first.dtype == np.float16 else 1e-4
    scale = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    return np.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)
