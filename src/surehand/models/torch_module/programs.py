"""The two saved forms of a torch module, behind one way to call them."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from surehand.core.errors import SetupError, quote, suggest
from surehand.core.schema.raw import STRUCT_CODES
from surehand.models.arrays import Input, Rows

_TRAINING_FLAGS = {
    **dict.fromkeys(["batch_norm", "_native_batch_norm_legit_functional"], 5),
    **dict.fromkeys(["dropout", "dropout_", "feature_dropout", "alpha_dropout"], 2),
}
"""Where in its arguments each operator is told to train."""


class Scripted:
    """TorchScript, which records its inputs' names but neither their types nor their shapes."""

    batch_sizes = (1, sys.maxsize)
    example: Rows | None = None

    def __init__(self, path: Path, device: str, datatypes: Mapping[str, str]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Serving cannot change the format.
            self.module = torch.jit.load(path, map_location=device)  # type: ignore[no-untyped-call]
        # Tracing writes the mode into the graph, where `eval` cannot change it.
        graph = self.module.inlined_graph
        for operator, position in _TRAINING_FLAGS.items():
            for node in graph.findAllNodes(f"aten::{operator}"):
                if _is_training(operator, position, [each.toIValue() for each in node.inputs()]):
                    raise _in_training_mode(path)
        arguments = self.module.forward.schema.arguments[1:]
        tensors = [each for each in arguments if str(each.type) in ("Tensor", "Optional[Tensor]")]
        for each in arguments:
            if each not in tensors and not each.has_default_value():
                raise _not_a_batch(path, each.name)
        dtypes = _read_datatypes(datatypes, [each.name for each in tensors])
        self.inputs = [
            Input(each.name, dtypes.get(each.name), required=not each.has_default_value())
            for each in tensors
        ]
        self._untyped = {each.name for each in self.inputs if each.dtype is None}
        weights = chain(self.module.parameters(), self.module.buffers())
        self._float = next((w.dtype for w in weights if w.is_floating_point()), None)

    def call(self, module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        untyped = self._untyped.intersection(tensors)
        floats = {name for name in untyped if tensors[name].is_floating_point()}
        # JSON writes 1.0 as 1, so whole numbers may be indices or may be measurements.
        whole = {name for name in untyped if tensors[name].dtype == torch.int64}
        # Floats go first where the weights are floats: an index refuses them, but a cast does not.
        first, second = (floats | whole, floats) if self._float else (floats, floats | whole)
        try:
            return module(**self._as_floats(tensors, first))
        except (RuntimeError, IndexError) as error:
            if not whole or not re.search("type|long|indices", last_line(error), re.IGNORECASE):
                raise
        return module(**self._as_floats(tensors, second))

    def _as_floats(self, tensors: dict[str, torch.Tensor], names: set[str]) -> dict[str, Any]:
        dtype = self._float or torch.float32
        return {**tensors, **{name: tensors[name].to(dtype) for name in names}}


class Exported:
    """A `torch.export` program, which records every input's type and the sizes that it allows."""

    def __init__(self, path: Path, device: str) -> None:
        from torch.export.passes import move_to_device_pass

        with path.open("rb") as file:  # Given a path, torch insists on the suffix .pt2.
            program = torch.export.load(file)
        if any(map(_trains, program.graph.nodes)):
            raise _in_training_mode(path)
        signature = program.graph_signature
        names = {spec.arg.name for spec in signature.input_specs if spec.kind.name == "USER_INPUT"}
        self._arguments = {
            node.name: node.meta.get("val") for node in program.graph.nodes if node.name in names
        }
        self._layout = program.call_spec.in_spec
        tensors = {name: each for name, each in self._arguments.items() if torch.is_tensor(each)}
        for name, tensor in tensors.items():
            if not tensor.ndim:
                raise _not_a_batch(path, name)
        self.inputs = [_describe(name, tensor) for name, tensor in tensors.items()]
        least, most = zip(*(_size_range(each.shape[0], program) for each in tensors.values()))
        self.batch_sizes = (max(least), min(most))
        if max(least) > min(most):
            raise SetupError(f"{path.name}: every input's first dimension must count the items.")
        samples = pytree.tree_leaves(program.example_inputs) if program.example_inputs else []
        self.example: Rows | None = {
            name: np.array(sample[0].tolist())
            for name, sample in zip(self._arguments, samples)
            if name in tensors
        }
        # Moving the module alone would miss the devices that are written into its graph.
        self.module = move_to_device_pass(program, device).module()

    def call(self, module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        leaves = [
            tensors[name].to(recorded.dtype) if name in tensors else recorded
            for name, recorded in self._arguments.items()
        ]
        positional, named = pytree.tree_unflatten(leaves, self._layout)
        return module(*positional, **named)


def last_line(error: Exception) -> str:
    """TorchScript puts the model's source and the paths of its author's machine before it."""
    return str(error).strip().rpartition("\n")[2]


def _in_training_mode(path: Path) -> SetupError:
    return SetupError(
        f"{path.name} was recorded in training mode, so its answers would depend on chance or on "
        "other requests. Call model.eval(), then trace or export it again."
    )


def _not_a_batch(path: Path, name: str) -> SetupError:
    return SetupError(
        f"{path.name} takes {quote(name)}, which is not a tensor with a row for each item. "
        "Write a handler for it (surehand new NAME)."
    )


def _read_datatypes(datatypes: Mapping[str, str], names: list[str]) -> dict[str, np.dtype[Any]]:
    for name, datatype in datatypes.items():
        for given, known in ((name, names), (datatype, list(STRUCT_CODES))):
            if given not in known:
                hint = suggest(str(given), known)
                raise SetupError(f"handler: datatypes has an unknown {quote(given)}. {hint}")
    return {name: np.dtype(STRUCT_CODES[datatype]) for name, datatype in datatypes.items()}


def _describe(name: str, tensor: Any) -> Input:
    kind = "float32" if tensor.dtype == torch.bfloat16 else str(tensor.dtype).removeprefix("torch.")
    shape = tuple(size if isinstance(size, int) else None for size in tensor.shape[1:])
    return Input(name, np.dtype(kind), shape)


def _size_range(size: Any, program: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    bounds = program.range_constraints[size.node.expr]
    least, most = int(bounds.lower), int(min(bounds.upper, sys.maxsize))
    return (least if least > 2 else 1), most  # torch records 2 for a size that may also be 1.


def _is_training(operator: str, position: int, arguments: Sequence[Any]) -> bool:
    drops_nothing = "dropout" in operator and arguments[1] == 0
    return arguments[position] is True and not drops_nothing


def _trains(node: Any) -> bool:
    operator = getattr(node.target, "__name__", "").partition(".")[0]
    return operator in _TRAINING_FLAGS and _is_training(
        operator, _TRAINING_FLAGS[operator], node.args
    )
