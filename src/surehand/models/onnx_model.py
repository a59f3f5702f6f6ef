"""The handler for a plain ONNX file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Union

import numpy as np

from surehand.core.acceleration.onnx_sessions import open_session
from surehand.core.acceleration.plan import current_plan
from surehand.core.devices.resources import is_out_of_memory
from surehand.core.errors import InvalidInput, ModelFailed, SetupError, quote, shorten
from surehand.core.logs import logger
from surehand.core.schema.raw import LooseText
from surehand.core.schema.validators import validator_for
from surehand.models.arrays import (
    ArrayModel,
    InputSpec,
    Rows,
    choose_file,
    publish_inputs,
    worker_threads,
)
from surehand.models.base import require
from surehand.models.model_files import onnx_files
from surehand.models.onnx_batching import Batching, Outputs, count_rows, find_batching, row_of

Value = Union[np.ndarray, str, Sequence[Union[str, Sequence[str]]]]

_INPUT_ERRORS = ("InvalidArgument", "Fail", "RuntimeException")
_PROVIDERS = {"cuda": "CUDAExecutionProvider", "mps": "CoreMLExecutionProvider"}
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "string": "object",
    **{name: name for name in ("float16", "bool")},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_FATAL_ONLY = 4
_FAILED_CHECK = re.compile(r"\S+\.(?:h|cc):\d+ .*? was false\. (?=\S)")

_as_numbers = validator_for(np.ndarray, {})


class OnnxModel(ArrayModel):
    """An item is one row of the model's input, or a dict of rows by input name.

    An answer is one row of its output, or a dict of rows if it has several. If the model has no
    batch dimension, items and answers are whole tensors.
    """

    _option_types: ClassVar[dict[str, type]] = {
        **ArrayModel._option_types,
        "batch_dimension": bool,
        "independent_rows": bool,
    }

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        path = choose_file(onnx_files(model_dir), self.options.get("file"), "ONNX file", model_dir)
        self._session, self.device = _open_session(path, device)
        self._run_options = require("onnxruntime", "onnx").RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY  # The caller gets the error instead.
        self._output_names = [each.name for each in self._session.get_outputs()]
        graph = require("onnx", "onnx").load(path, "protobuf", load_external_data=False)
        tensors = _input_tensors(self._session, graph, path)
        rows = [replace(each, shape=(each.shape or ())[1:]) for each in tensors]
        self._batching = self._find_batching(tensors, rows, graph)
        self._inputs = rows if self._batching else tensors
        publish_inputs(self)
        if not self._batching:
            logger.info("%s has no batch dimension, so an item is a whole tensor.", path.name)
        elif self._batching.why_alone:
            logger.info(
                "Running %s on one item at a time: %s.", path.name, self._batching.why_alone
            )
        example = self._batching and self._batching.example
        if example and self.cost(example) <= self.options.get("max_elements", np.inf):
            self._offer_example(example)
        return self._session

    def _find_batching(
        self, tensors: list[InputSpec], rows: list[InputSpec], graph: Any
    ) -> Batching | None:
        """Return how rows are batched, or None if the first dimension does not count the items."""
        wanted, is_independent = map(self.options.get, ("batch_dimension", "independent_rows"))
        sizes = {each.shape[0] if each.shape else 0 for each in tensors}
        size = 1 if sizes == {1, None} else sizes.pop() if len(sizes) == 1 else 0
        if size == 0 and wanted:
            raise SetupError("handler: batch_dimension is true, but the inputs share none.")
        if size == 0 or wanted is False:
            return None
        batching = find_batching(graph, rows, self._session.get_outputs(), size, self._call)
        if is_independent and len(batching.split) == len(self._output_names):
            return replace(batching, why_alone=None)
        # A fixed size over 1 is a batch only if it acts as one. It may count channels or features.
        is_doubtful = batching.why_alone or not any(each.shape for each in rows)
        if size not in (None, 1) and is_doubtful and not wanted:
            return None
        if is_independent is False:
            return replace(batching, why_alone="independent_rows is false")
        return batching

    def preprocess(self, item: Value | Mapping[str, Value]) -> Rows:
        rows = {each.name: _checked(each, value) for each, value in self._by_input(item)}
        self._check_size(self.cost(rows))
        return rows

    def _run(self, stacked: dict[str, np.ndarray], count: int) -> list[Any]:
        batching = self._batching
        step = 1 if not batching or batching.why_alone else batching.size or count
        answers: list[Outputs] = []
        for start in range(0, count, step):
            if batching:
                answers += self._run_rows(stacked, start, min(step, count - start), batching)
            else:
                answers.append(
                    self._call({name: each[start, ...] for name, each in stacked.items()})
                )
        first, *others = self._output_names
        return answers if others else [each[first] for each in answers]

    def _run_rows(
        self, stacked: dict[str, np.ndarray], start: int, count: int, batching: Batching
    ) -> list[Outputs]:
        size = batching.size or count
        # A fixed batch is filled with copies of the last row, since zeros may not be valid input.
        pick = start + np.minimum(np.arange(size), count - 1)
        outputs = self._call({name: each[pick] for name, each in stacked.items()})
        for name in batching.split:
            if count_rows(outputs[name]) != size:
                raise ModelFailed(
                    f"the first dimension of the output {quote(name)} does not count the items. "
                    "Set batch_dimension: false in the handler: section of model-config.yaml"
                )
        return [
            {
                name: row_of(each, index) if name in batching.split else each
                for name, each in outputs.items()
            }
            for index in range(count)
        ]

    def _call(self, feed: Mapping[str, np.ndarray]) -> Outputs:
        return dict(zip(self._output_names, self._session.run(None, feed, self._run_options)))

    def _refusal(self, error: Exception) -> str | None:
        return _cause(error) if type(error).__name__ in _INPUT_ERRORS else None


def _checked(spec: InputSpec, value: Any) -> np.ndarray:
    takes_text = spec.dtype == object
    if isinstance(value, np.ndarray):
        if takes_text and value.size:
            raise InvalidInput(f"input {quote(spec.name)} takes text, not numbers")
        return spec.check(value)
    if takes_text:
        row = np.array(value, object)
        if not all(isinstance(each, str) for each in row.flat):
            raise InvalidInput(f"the rows of input {quote(spec.name)} differ in length")
        return spec.check(row)
    try:  # A form's fields are text, which may spell numbers.
        row = _as_numbers(LooseText(value) if isinstance(value, str) else value)
    except InvalidInput:
        raise InvalidInput(f"input {quote(spec.name)} takes {spec.dtype}, not text") from None
    return spec.check(row)


def _cause(error: Exception) -> str:
    """Return an error's text without the status codes and the C++ source that precede it."""
    text = str(error).split(" : ", 3)[-1].rpartition("Status Message:")[2]
    return _FAILED_CHECK.sub("", " ".join(text.split()), count=1)


def _open_session(path: Path, device: str) -> tuple[Any, str]:
    """Return the session, and the device that it really runs on."""
    onnxruntime = require("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = worker_threads()
    # Threads that spin between calls would take the cores of other workers.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    kind, _, index = device.partition(":")
    provider = _PROVIDERS.get(kind)
    providers: list[Any] = ["CPUExecutionProvider"]
    if provider in onnxruntime.get_available_providers():
        providers.insert(0, (provider, {"device_id": index} if index else {}))
    try:
        session = open_session(path, options, providers)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise SetupError(
            f"onnxruntime cannot load {path.name}: {shorten(_cause(error), 500)} "
            "Check that the file and any external data beside it were copied whole."
        ) from None
    session.disable_fallback()  # Otherwise one failed call would move the model to the CPU.
    if kind == "cpu" or provider in session.get_providers():
        return session, device
    problem = f"onnxruntime cannot use {device}, because its {provider} is missing or did not start"
    cure = "Install onnxruntime-gpu in place of onnxruntime, or set" if kind == "cuda" else "Set"
    if current_plan().settings.device != "auto":
        raise SetupError(f"{problem}. {cure} device to cpu.")
    logger.warning("Using the CPU: %s. %s device to cpu.", problem, cure)
    return session, "cpu"


def _input_tensors(session: Any, model: Any, path: Path) -> list[InputSpec]:
    """Describe each input as a whole, with its first dimension."""
    # onnxruntime gives a scalar and a tensor of unknown rank the same shape.
    ranked = {each.name for each in model.graph.input if each.type.tensor_type.HasField("shape")}
    inputs = []
    for each in session.get_inputs():
        dtype = _DTYPES.get(each.type.removeprefix("tensor(").removesuffix(")"))
        if dtype is None:
            raise SetupError(
                f"The input {quote(each.name)} of {path.name} is a {each.type}, which a request "
                "cannot carry. Write a handler for it (surehand new NAME)."
            )
        shape = tuple(size if isinstance(size, int) and size > 0 else None for size in each.shape)
        inputs.append(InputSpec(each.name, np.dtype(dtype), shape if each.name in ranked else None))
    if not inputs:
        raise SetupError(f"{path.name} has no inputs, so a request could not affect its answer.")
    return inputs
