"""The base class of TorchModule and KerasModel, whose models take and return arrays."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from surehand.core.devices.resources import is_out_of_memory, usable_cores
from surehand.core.errors import InvalidInput, ModelFailed, SetupError, quote, shorten, suggest
from surehand.core.schema.json_schema import Schema, array_schema, element_schema
from surehand.core.schema.model_schema import declare_inputs
from surehand.core.schema.raw import cast_if_it_fits
from surehand.models.base import ReadyMade, in_groups

Rows = dict[str, np.ndarray]
"""One item, as a row for each of the model's inputs."""

_MAX_ELEMENTS = 2**24

# torch and Keras raise a plain RuntimeError or ValueError for each of these faults, with no
# subclass or code. Only the text identifies them, so every such pattern is kept here.
DEVICE_ERROR = re.compile(r"CUDA|cuDNN|CUBLAS|\bHIP\b|\bMPS\b|same device")
TORCH_DTYPE_ERROR = re.compile("type|long|indices", re.IGNORECASE)
KERAS_SAFE_MODE_ERROR = re.compile("safe_mode")


@dataclass(frozen=True)
class InputSpec:
    """What a model declares about one input. A dtype, shape or size of None accepts anything."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | None, ...] | None = None
    """The shape of one row, without the batch dimension."""
    required: bool = True

    def check(self, row: np.ndarray) -> np.ndarray:
        if self.shape == (1,) and row.shape == ():
            row = row.reshape(1)
        if not row.size:
            raise InvalidInput(f"input {quote(self.name)} is empty")
        if self.shape is not None and not _fits(row.shape, self.shape):
            wanted = ", ".join("any" if size is None else str(size) for size in self.shape)
            raise InvalidInput(
                f"input {quote(self.name)} takes rows of shape [{wanted}], not {list(row.shape)}"
            )
        return row if self.dtype is None else self._convert(row, self.dtype)

    def json_schema(self) -> Schema:
        schema = {"type": "string"} if self.dtype == object else element_schema(self.dtype)
        for size in reversed(self.shape or ()):
            schema = {"minItems": 1, **array_schema(schema, size)}
        return schema

    def _convert(self, row: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
        converted: np.ndarray | None = cast_if_it_fits(row, dtype)
        if converted is None:
            raise InvalidInput(f"input {quote(self.name)} is {dtype}, and some values do not fit")
        return converted


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(
        want in (None, got) for got, want in zip(shape, wanted)
    )


def _is_scalar(rows: Rows) -> bool:
    return not any(row.ndim for row in rows.values())


class ArrayModel(ReadyMade):
    """Stacks rows of equal shape into one call. It never pads, which would change the answers."""

    max_batch_size = 256
    max_batch_cost: float | None = 2**22  # This is about 27 colour images of 224 x 224.
    _option_types: ClassVar[dict[str, type]] = {"file": str, "max_elements": int}
    _inputs: Sequence[InputSpec]

    def cost(self, rows: Rows) -> int:
        return sum(row.size for row in rows.values())

    def predict(self, batch: list[Rows]) -> list[Any]:
        # Scalars run alone. If they were stacked, the model would read the numbers of several
        # callers as one vector.
        keys = (
            index
            if _is_scalar(rows)
            else tuple((name, row.shape, row.dtype) for name, row in rows.items())
            for index, rows in enumerate(batch)
        )
        return in_groups(self._answer_alike, batch, keys)

    def _answer_alike(self, group: list[Rows]) -> list[Any]:
        stacked = {name: np.stack([rows[name] for rows in group]) for name in group[0]}
        try:
            return self._run(stacked, len(group))
        except Exception as error:
            reason = self._refusal(error)
            if reason is None or is_out_of_memory(error) or DEVICE_ERROR.search(str(error)):
                raise
            given = ", ".join(f"{row.dtype} {list(row.shape)}" for row in group[0].values())
            hint = (
                ". A list is many items: one vector is [[1, 2, 3]]" if _is_scalar(group[0]) else ""
            )
            raise InvalidInput(
                f"the model refused rows of {given}: {shorten(reason, 300)}{hint}"
            ) from error

    def _run(self, stacked: dict[str, np.ndarray], count: int) -> list[Any]:
        """Run the model on the stacked inputs, and return an answer for each of `count` rows."""
        raise NotImplementedError

    def _refusal(self, error: Exception) -> str | None:
        """Return a short reason if the library raises this error for bad input, or else None."""
        raise NotImplementedError

    def _by_input(self, item: Any) -> Iterator[tuple[InputSpec, Any]]:
        """Pair each of the model's inputs with the item's value for it."""
        names = [each.name for each in self._inputs]
        if not isinstance(item, Mapping):
            item = {names[0]: item}
        elif len(names) == len(item) == 1:  # As on the v2 routes, a single input may have any name.
            item = dict(zip(names, item.values()))
        for name in item:
            if name not in names:
                raise InvalidInput(f"unknown input {quote(name)}. {suggest(name, names)}")
        for each in self._inputs:
            if each.name in item:
                yield each, item[each.name]
            elif each.required:
                raise InvalidInput(
                    f"input {quote(each.name)} is missing. Send these by name: {', '.join(names)}"
                )

    def _check_size(self, elements: int) -> None:
        limit = self.options.get("max_elements", _MAX_ELEMENTS)
        if elements > limit:
            raise InvalidInput(f"a row has {elements:,} elements, and max_elements is {limit:,}")

    def _offer_example(self, rows: Rows) -> None:
        """Use `rows` for warm-up, unless a subclass has its own examples or `preprocess`."""
        if not self.examples and not self._overrides("preprocess"):
            self.examples = [{name: row.tolist() for name, row in rows.items()}]


def publish_inputs(handler: ArrayModel) -> None:
    """Publish the inputs that the model's file declares, unless a subclass takes other items."""
    inputs = handler._inputs
    is_known = all(each.dtype is not None and each.shape is not None for each in inputs)
    if is_known and not handler._overrides("preprocess"):
        declare_inputs(handler, {each.name: each.json_schema() for each in inputs})


def split_rows(outputs: Any, count: int) -> list[Any]:
    """Split a batch's output into a row for each item. Several outputs give a dict of rows."""
    columns = {name: _rows_of(name, output, count) for name, output in _named(outputs, ())}
    if not isinstance(outputs, (Mapping, list, tuple)):
        return columns["output"]
    return [{name: rows[index] for name, rows in columns.items()} for index in range(count)]


def may_be_transposed(outputs: Any, count: int) -> bool:
    """Return whether the rows may lie along a later dimension, as in an LSTM's state.

    `split_rows` cannot tell when the sizes are equal, so the caller tries it on fewer rows too.
    """
    return any(count in getattr(each, "shape", ())[1:] for _, each in _named(outputs, ()))


def _named(outputs: Any, path: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    if isinstance(outputs, Mapping):
        for key, each in outputs.items():
            yield from _named(each, (*path, key))
    elif isinstance(outputs, (list, tuple)):
        for index, each in enumerate(outputs):
            yield from _named(each, (*(path or ["output"]), index))
    elif outputs is not None:
        yield "_".join(map(str, path or ["output"])), outputs


def _rows_of(name: str, output: Any, count: int) -> list[Any]:
    shape = tuple(getattr(output, "shape", ()))
    if count == 1 and not shape:  # The model dropped the batch dimension of size 1.
        return [output]
    if shape[:1] != (count,):
        raise ModelFailed(
            f"{quote(name)} has shape {list(shape)} for {count} rows of input. "
            "Every output's first dimension must count the rows"
        )
    return list(output)


def worker_threads() -> int:
    """Return the threads that `limit_threads` gave this worker, for a library that must be told."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return (int(given) if given.isdecimal() else 0) or usable_cores()


def choose_file(found: Sequence[Path], wanted: str | None, kind: str, folder: Path) -> Path:
    """Return the model file that the `file` option names, or else the only one that was found."""
    by_name = {path.name: path for path in found}
    if not found:
        raise SetupError(f"{folder} holds no {kind}.")
    if wanted is not None and wanted not in by_name:
        raise SetupError(f"handler: file {quote(wanted)} is no {kind}. {suggest(wanted, by_name)}")
    if wanted is None and len(found) > 1:
        raise SetupError(
            f"{folder} holds several models: {', '.join(by_name)}. "
            "Name one as `file` in the handler: section of model-config.yaml."
        )
    return found[0] if wanted is None else by_name[wanted]
