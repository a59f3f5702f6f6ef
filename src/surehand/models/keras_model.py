"""The handler for a model that Keras 3 saved."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Union

import numpy as np

from surehand.core.acceleration.plan import HALF_PRECISIONS, current_plan
from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.core.schema.scalars import validate_bytes
from surehand.models.arrays import (
    KERAS_SAFE_MODE_ERROR,
    ArrayModel,
    InputSpec,
    Rows,
    choose_file,
    may_be_transposed,
    publish_inputs,
    split_rows,
)
from surehand.models.base import require
from surehand.models.catalog import keras_files
from surehand.models.images import example_image, read_image

Value = Union[np.ndarray, bytes, str]

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
_INPUT_ERRORS = ("ValueError", "IndexError", "RuntimeError", "InvalidArgumentError")
# This finds the cause in a long error, for the message of a 400. Keras prints the cause in bold,
# and TensorFlow puts it after a traceback.
_ERROR_CAUSE = re.compile(r"\x1b\[1m(.+?)(?:\x1b|\n)|\n(.+)\n\s*\[\[\{\{node")

_BACKENDS = ("tensorflow", "torch", "jax")


class KerasModel(ArrayModel):
    """An item is one row of the model's input or an image, or a dict of those by input name.

    An answer is one row of its output, or a dict of rows if it has several.
    """

    _option_types: ClassVar[dict[str, type]] = {
        **ArrayModel._option_types,
        "backend": str,
        "interpolation": str,
        "keep_bit_depth": bool,
        "rescale": float,
        "trust_remote_code": bool,
    }

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        self._interpolation = self.options.get("interpolation", "nearest")
        if self._interpolation not in _INTERPOLATIONS:
            hint = suggest(self._interpolation, _INTERPOLATIONS)
            raise SetupError(f"handler: unknown interpolation {quote(self._interpolation)}. {hint}")
        kind = "model saved by Keras (.keras or .h5)"
        path = choose_file(keras_files(model_dir), self.options.get("file"), kind, model_dir)
        self._keras = keras = _import_keras(self.options.get("backend"))
        _switch_tf32(keras.config.backend())
        self._device_name = _backend_device(keras, device)
        with keras.device(self._device_name):
            model = self._load_model(path)
        if keras.config.backend() == "tensorflow":
            model.jit_compile = False  # XLA would compile the model again for each chunk size.
        self._inputs = _inputs_of(model)
        if not _takes_one_image(self._inputs):
            publish_inputs(self)
        elif not self.examples and not self._overrides("preprocess"):
            self.examples = [example_image()]
        shapes: dict[str, Any] = {each.name: each.shape for each in self._inputs}
        rows = None
        if all(shape is not None and None not in shape for shape in shapes.values()):
            rows = {name: np.zeros(shape) for name, shape in shapes.items()}
            self._offer_example(rows)
        current_plan().applies_precision = True
        if current_plan().settings.precision in HALF_PRECISIONS:
            with keras.device(self._device_name):
                _mix_precision(keras, model, rows and _sample_batch(self._inputs, model))
        return model

    def _load_model(self, path: Path) -> Any:
        trusted = self.options.get("trust_remote_code", False)
        try:
            return self._keras.saving.load_model(path, compile=False, safe_mode=not trusted)
        except ValueError as error:
            if trusted or not KERAS_SAFE_MODE_ERROR.search(str(error)):
                raise
            raise SetupError(
                f"{path.name} holds Python code, such as a Lambda layer. If you trust it, set "
                "trust_remote_code: true in the handler: section of model-config.yaml."
            ) from None

    def preprocess(self, item: Value | Mapping[str, Value]) -> Rows:
        rows = {}
        for each, value in self._by_input(item):
            row = value if isinstance(value, np.ndarray) else self._pixels(value, each)
            rows[each.name] = each.check(row)
        self._check_size(self.cost(rows))
        return rows

    def _pixels(self, content: bytes | str, target: InputSpec) -> np.ndarray:
        """Decode an image, and resize it as `keras.utils.load_img` does."""
        shape = target.shape or ()
        channels_first = len(shape) == 3 and shape[2] not in _MODES
        if channels_first:
            shape = (*shape[1:], shape[0])
        channels = 1 if len(shape) == 2 else shape[2] if len(shape) == 3 else None
        if channels is None or channels not in _MODES:
            raise InvalidInput(f"input {quote(target.name)} takes an array of numbers")
        keeps_depth = self.options.get("keep_bit_depth", False)
        image = read_image(validate_bytes(content), _MODES[channels], keeps_depth)
        from PIL import Image

        size = (shape[1] or image.width, shape[0] or image.height)
        self._check_size(size[0] * size[1] * channels)
        image = image.resize(size, Image.Resampling[self._interpolation.upper()])
        pixels: np.ndarray = np.asarray(image, np.float32) * self.options.get("rescale", 1)
        if len(shape) == 3:
            pixels = np.atleast_3d(pixels)
        return pixels.transpose(2, 0, 1) if channels_first else pixels

    def _run(self, stacked: dict[str, np.ndarray], count: int) -> list[Any]:
        with self._keras.device(self._device_name):
            # `predict` would be slower, because it builds a data set on every call.
            outputs = self.model.predict_on_batch(_arranged(stacked, self.model))
        outputs = self._keras.tree.map_structure(_as_float32, outputs)
        names = getattr(self.model, "output_names", None) or ()
        if isinstance(outputs, (list, tuple)) and len(set(names)) == len(outputs):
            outputs = dict(zip(names, outputs))
        if count > 1 and may_be_transposed(outputs, count):
            self._run({name: each[:1] for name, each in stacked.items()}, 1)
        return split_rows(outputs, count)

    def _refusal(self, error: Exception) -> str | None:
        if type(error).__name__ not in _INPUT_ERRORS:
            return None
        cause = _ERROR_CAUSE.search(str(error))
        return (cause[1] or cause[2]).strip() if cause else str(error).strip().partition("\n")[0]


def _takes_one_image(inputs: Sequence[InputSpec]) -> bool:
    """Tell whether an image can be the example. Pillow is optional, and integers may not fit."""
    shape, dtype = inputs[0].shape or (), inputs[0].dtype
    is_image = len(shape) == 3 and shape[2] in _MODES and None not in shape
    return len(inputs) == 1 and is_image and dtype == np.float32 and bool(find_spec("PIL"))


def _arranged(stacked: dict[str, np.ndarray], model: Any) -> Any:
    """Arrange a batch as the model takes it: in a dict, in a list or alone."""
    layout, arrays = getattr(model, "input", None), list(stacked.values())
    if isinstance(layout, Mapping):
        return stacked
    return arrays if isinstance(layout, (list, tuple)) else arrays[0]


def _as_float32(output: Any) -> Any:
    is_half = str(getattr(output, "dtype", "")) in HALF_PRECISIONS
    return output.astype(np.float32) if is_half else output


def _sample_batch(inputs: Sequence[InputSpec], model: Any) -> Any:
    """Make two rows of numbers from 0 to 1. For whole numbers, such as indices, those are all 0."""
    random: Any = np.random.default_rng(0).random
    rows = {each.name: random((2, *(each.shape or ()))).astype(each.dtype) for each in inputs}
    return _arranged(rows, model)


def _mix_precision(keras: Any, model: Any, sample: Any) -> None:
    """Use Keras's mixed precision, in which layers compute in half but keep float32 weights."""
    from surehand.core.acceleration.precision import claim_precision, convert_if_close

    if not claim_precision():
        return
    policies = [(layer, layer.dtype_policy) for layer in _layers_of(model, keras)]

    def convert() -> None:
        for layer, policy in policies:
            if policy.name == "float32" or policy.name.startswith("mixed_"):
                layer.dtype_policy = f"mixed_{current_plan().settings.precision}"

    def undo() -> None:
        for layer, policy in policies:
            layer.dtype_policy = policy

    def probe() -> list[Any]:
        outputs = keras.tree.flatten(model(sample, training=False))
        return [keras.ops.convert_to_numpy(keras.ops.cast(each, "float32")) for each in outputs]

    convert_if_close(convert, undo, None if sample is None else probe)


def _layers_of(model: Any, keras: Any) -> list[Any]:
    """List the layers to convert. Those that prepare raw inputs need float32's range and digits."""
    return [
        layer
        for layer in model._flatten_layers()  # `layers` would leave out the layers inside others.
        if not isinstance(layer, (keras.Model, keras.layers.InputLayer))
        and ".preprocessing." not in type(layer).__module__
    ]


def _switch_tf32(backend: str) -> None:
    """TensorFlow and JAX use TF32 by default, so only the precision float32 has to switch it."""
    if current_plan().settings.precision != "float32":
        return
    if backend == "tensorflow":
        import_module(backend).config.experimental.enable_tensor_float_32_execution(False)
    elif backend == "jax":
        import_module(backend).config.update("jax_default_matmul_precision", "highest")


def _inputs_of(model: Any) -> list[InputSpec]:
    tensors = getattr(model, "inputs", None)
    if not tensors:  # A subclass of keras.Model declares no inputs.
        return [InputSpec("input")]
    layout = getattr(model, "input", None)
    named = layout if isinstance(layout, Mapping) else {each.name: each for each in tensors}
    for name, tensor in named.items():
        if getattr(tensor, "dtype", "string") == "string":
            raise SetupError(
                f"The model's input {quote(name)} is not an array of numbers. "
                "Write a handler for it (surehand new NAME)."
            )
    return [InputSpec(name, np.dtype(each.dtype), each.shape[1:]) for name, each in named.items()]


def _import_keras(backend: str | None) -> Any:
    """Import Keras on the chosen back end. Keras reads that choice once, at its first import."""
    if backend is not None:
        if backend not in _BACKENDS:
            hint = suggest(backend, _BACKENDS)
            raise SetupError(f"handler: unknown backend {quote(backend)}. {hint}")
        os.environ["KERAS_BACKEND"] = backend
    elif not find_spec("tensorflow"):
        os.environ.setdefault("KERAS_BACKEND", "torch")
    # By default, TensorFlow and JAX let the first worker take all the memory of every GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    keras = require("keras", extra="keras")
    if backend not in (None, keras.config.backend()):
        raise SetupError(
            f"handler: backend is {backend}, but Keras was already imported on "
            f"{keras.config.backend()}. Set KERAS_BACKEND instead."
        )
    return keras


def _backend_device(keras: Any, device: str) -> str:
    """Translate a torch device name, such as "cuda:1", into the back end's name for it."""
    backend = keras.config.backend()
    if backend == "torch":
        return device
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return "cpu:0"
    # If the GPU is missing, TensorFlow would silently run on the CPU.
    if int(index) >= len(keras.distribution.list_devices("gpu")):
        raise SetupError(
            f"device is {device}, but {backend} sees no such GPU. "
            "Install its GPU build, or set device to cpu."
        )
    return f"gpu:{index}"
