"""The handler for a module that TorchScript or `torch.export` saved."""

from __future__ import annotations

import sys
import warnings
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils import _pytree as pytree

from surehand.core.acceleration.accelerate import CallArguments, accelerate_for
from surehand.core.acceleration.plan import current_plan, needs_preparing
from surehand.core.errors import SetupError, quote, suggest
from surehand.core.schema.raw import STRUCT_CODES
from surehand.models.arrays import (
    TORCH_DTYPE_ERROR,
    ArrayModel,
    InputSpec,
    Rows,
    choose_file,
    may_be_transposed,
    publish_inputs,
    split_rows,
)
from surehand.models.catalog import is_exported, torch_files

# The errors that bad input causes. An exported program checks sizes with assertions, and a `raise`
# in TorchScript becomes a jit.Error.
_INPUT_ERRORS = (RuntimeError, IndexError, AssertionError, torch.jit.Error)

_TRAINING_FLAGS = {
    **dict.fromkeys(["batch_norm", "_native_batch_norm_legit_functional"], 5),
    **dict.fromkeys(["dropout", "dropout_", "feature_dropout", "feature_dropout_"], 2),
    **dict.fromkeys(["alpha_dropout", "feature_alpha_dropout", "native_dropout"], 2),
    **dict.fromkeys(["lstm", "gru", "rnn_relu", "rnn_tanh"], 6),
}
"""For each operator, the position of the argument that turns training mode on."""


class TorchModule(ArrayModel):
    """An item is one row of the module's input, or a dict of rows by `forward`'s argument names.

    An answer is one row of its output, or a dict of rows if it has several.
    """

    _option_types: ClassVar[dict[str, type]] = {**ArrayModel._option_types, "datatypes": dict}

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        kind = "file saved by torch.jit.save or torch.export.save"
        path = choose_file(torch_files(model_dir), self.options.get("file"), kind, model_dir)
        _check_intact(path)
        datatypes = self.options.get("datatypes", {})
        if datatypes and is_exported(path):
            raise SetupError(f"handler: {path.name} records its own datatypes. Remove the option.")
        self._program = (
            _ExportedProgram(path, device)
            if is_exported(path)
            else _ScriptedProgram(path, device, datatypes)
        )
        self._inputs = self._program.inputs
        publish_inputs(self)
        if self._program.example:
            self._offer_example(self._program.example)
        # The program gives up the module, so that half precision can free its float32 weights.
        return self._accelerated(vars(self._program).pop("module"))

    def _accelerated(self, module: Any) -> Any:
        if not needs_preparing(current_plan().settings):
            return accelerate_for(module, [])
        if not self.examples or self._overrides("preprocess"):
            rows = self._program.example
        else:
            item = self.examples[0]
            named = item if isinstance(item, dict) else {self._inputs[0].name: item}
            rows = {name: np.asarray(row) for name, row in named.items()}
        if not rows:
            raise SetupError(
                f"For {current_plan()}, this file needs an example of its input. "
                "Subclass TorchModule, and give it examples."
            )
        checked = {each.name: each.check(row) for each, row in self._by_input(rows)}
        minimum, maximum = self._program.batch_sizes
        sizes = (min(max(minimum, 2), maximum), minimum)
        return accelerate_for(module, [self._call_for(module, checked, size) for size in sizes])

    def _call_for(self, module: Any, rows: Rows, size: int) -> CallArguments:
        """Return the arguments that the module is called with for `size` copies of this item."""
        calls = []

        def record(*args: Any, **kwargs: Any) -> Any:
            calls.append((args, kwargs))
            return module(*args, **kwargs)

        batch = {name: torch.from_numpy(np.stack([row] * size)) for name, row in rows.items()}
        with torch.no_grad():
            self._program.call(record, {name: each.to(self.device) for name, each in batch.items()})
        return calls[-1]

    def preprocess(self, item: np.ndarray | dict[str, np.ndarray]) -> Rows:
        rows = {each.name: each.check(row) for each, row in self._by_input(item)}
        self._check_size(self.cost(rows))
        return rows

    def _run(self, stacked: dict[str, np.ndarray], count: int) -> list[Any]:
        minimum, maximum = self._program.batch_sizes
        answers: list[Any] = []
        for start in range(0, count, maximum):
            size = min(maximum, count - start)
            tensors = {
                name: torch.from_numpy(_pad_rows(rows[start : start + size], minimum)).to(
                    self.device
                )
                for name, rows in stacked.items()
            }
            outputs = self._program.call(self.model, tensors)
            outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, outputs)
            answers += split_rows(outputs, max(size, minimum))[:size]
            if size > minimum and may_be_transposed(outputs, size):
                fewer = {name: each[:minimum] for name, each in tensors.items()}
                split_rows(self._program.call(self.model, fewer), minimum)
        return answers

    def _refusal(self, error: Exception) -> str | None:
        return _last_line(error) if isinstance(error, _INPUT_ERRORS) else None


def _check_intact(path: Path) -> None:
    """torch does not verify a file's checksums, so it would load damaged weights."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to skip the checksums, and then writes 0.
            for member in filter(lambda each: each.CRC, archive.infolist()):
                with archive.open(member) as content:
                    while content.read(1 << 20):
                        pass
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise SetupError(f"{path.name} is damaged: {error}. Copy or save it again.") from None


def _pad_rows(rows: np.ndarray, minimum: int) -> np.ndarray:
    """Fill a fixed batch size with copies of the last row, since zeros may not be valid input."""
    missing = minimum - len(rows)
    return np.concatenate([rows, rows[-1:].repeat(missing, axis=0)]) if missing > 0 else rows


class _ScriptedProgram:
    """A TorchScript file. It records the names of its inputs, but not their types or shapes."""

    batch_sizes = (1, sys.maxsize)
    example: Rows | None = None

    def __init__(self, path: Path, device: str, datatypes: Mapping[str, str]) -> None:
        with warnings.catch_warnings():
            # TorchScript is deprecated, but a server cannot change the file's format.
            warnings.simplefilter("ignore", DeprecationWarning)
            self.module = torch.jit.load(path, map_location=device)  # type: ignore[no-untyped-call]
        # Tracing writes training mode into the graph, where `eval` cannot change it.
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
            InputSpec(each.name, dtypes.get(each.name), required=not each.has_default_value())
            for each in tensors
        ]
        self._untyped = {each.name for each in self.inputs if each.dtype is None}
        if current_plan().settings.precision != "native":
            self.module.float()
        weights = chain(self.module.parameters(), self.module.buffers())
        self._float = next((w.dtype for w in weights if w.is_floating_point()), None)

    def call(self, module: Any, tensors: dict[str, torch.Tensor]) -> Any:
        untyped = self._untyped.intersection(tensors)
        floats = {name for name in untyped if tensors[name].is_floating_point()}
        # Many JSON writers send 1.0 as 1, so integers may be indices or floats, and both are tried.
        # If the weights are floats, try floats first: an embedding raises an error for floats,
        # whereas a cast would silently accept the wrong type.
        integers = {name for name in untyped if tensors[name].dtype == torch.int64}
        first, second = (floats | integers, floats) if self._float else (floats, floats | integers)
        try:
            return module(**self._as_floats(tensors, first))
        except (RuntimeError, IndexError) as error:
            if not integers or not TORCH_DTYPE_ERROR.search(_last_line(error)):
                raise
        return module(**self._as_floats(tensors, second))

    def _as_floats(self, tensors: dict[str, torch.Tensor], names: set[str]) -> dict[str, Any]:
        dtype = self._float or torch.float32
        return {**tensors, **{name: tensors[name].to(dtype) for name in names}}


class _ExportedProgram:
    """A `torch.export` file. It records the type of each input and the sizes that it allows."""

    def __init__(self, path: Path, device: str) -> None:
        from torch.export.passes import move_to_device_pass

        with path.open("rb") as file:  # Given a path, torch would insist on the suffix .pt2.
            program = torch.export.load(file)
        if any(map(_is_training_node, program.graph.nodes)):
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
        self.inputs = [_input_spec(name, tensor) for name, tensor in tensors.items()]
        minimum, maximum = zip(*(_size_range(each.shape[0], program) for each in tensors.values()))
        self.batch_sizes = (max(minimum), min(maximum))
        if max(minimum) > min(maximum):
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


def _last_line(error: Exception) -> str:
    """Return an error's last line. TorchScript puts source code and private paths before it."""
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


def _input_spec(name: str, tensor: Any) -> InputSpec:
    kind = "float32" if tensor.dtype == torch.bfloat16 else str(tensor.dtype).removeprefix("torch.")
    shape = tuple(size if isinstance(size, int) else None for size in tensor.shape[1:])
    return InputSpec(name, np.dtype(kind), shape)


def _size_range(size: Any, program: Any) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    bounds = program.range_constraints[size.node.expr]
    minimum, maximum = int(bounds.lower), int(min(bounds.upper, sys.maxsize))
    # torch records a lower bound of 2 for a size that may also be 1.
    return (minimum if minimum > 2 else 1), maximum


def _is_training(operator: str, position: int, arguments: Sequence[Any]) -> bool:
    # Except in batch norm, the flag follows the share of values to drop.
    drops_nothing = "batch_norm" not in operator and arguments[position - 1] == 0
    return arguments[position] is True and not drops_nothing


def _is_training_node(node: Any) -> bool:
    operator = getattr(node.target, "__name__", "").partition(".")[0]
    return operator in _TRAINING_FLAGS and _is_training(
        operator, _TRAINING_FLAGS[operator], node.args
    )
