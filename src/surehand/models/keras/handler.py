"""Arrays or images in, and arrays out of, a Keras 3 model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Union

import numpy as np

from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.core.schema.scalars import validate_bytes
from surehand.models.arrays import ArrayModel, Input, Rows, split_rows
from surehand.models.images import decode_image
from surehand.models.keras import saved_models
from surehand.models.keras.backend import device_name, import_keras
from surehand.models.model_files import choose_file

Value = Union[np.ndarray, bytes, str]

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
_REFUSALS = ("ValueError", "IndexError", "RuntimeError", "InvalidArgumentError")
# Keras sets the cause in bold, and TensorFlow puts it after a traceback.
_GIST = re.compile(r"\x1b\[1m(.+?)(?:\x1b|\n)|\n(.+)\n\s*\[\[\{\{node")


class KerasModel(ArrayModel):
    """An item is one row of the model's input or an image, or a dict of those by input name.

    An answer is one row of its output, or a dict of rows if it has several.
    """

    _option_types: ClassVar[dict[str, type]] = {
        **ArrayModel._option_types,
        "backend": str,
        "interpolation": str,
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
        path = choose_file(saved_models(model_dir), self.options.get("file"), kind, model_dir)
        self._keras = keras = import_keras(self.options.get("backend"))
        self._device_name = device_name(keras, device)
        with keras.device(self._device_name):
            model = self._load_model(path)
        if keras.config.backend() == "tensorflow":
            model.jit_compile = False  # XLA would compile again for each size of chunk.
        self._inputs = _inputs_of(model)
        shapes: dict[str, Any] = {each.name: each.shape for each in self._inputs}
        if all(shape is not None and None not in shape for shape in shapes.values()):
            self._offer_example({name: np.zeros(shape) for name, shape in shapes.items()})
        return model

    def _load_model(self, path: Path) -> Any:
        trusted = self.options.get("trust_remote_code", False)
        try:
            return self._keras.saving.load_model(path, compile=False, safe_mode=not trusted)
        except ValueError as error:
            if trusted or "safe_mode" not in str(error):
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

    def _pixels(self, content: bytes | str, target: Input) -> np.ndarray:
        """As `keras.utils.load_img` and `img_to_array` would give them."""
        shape = target.shape or ()
        channels_first = len(shape) == 3 and shape[2] not in _MODES
        if channels_first:
            shape = (*shape[1:], shape[0])
        channels = 1 if len(shape) == 2 else shape[2] if len(shape) == 3 else None
        if channels is None or channels not in _MODES:
            raise InvalidInput(f"input {quote(target.name)} takes an array of numbers")
        image = decode_image(validate_bytes(content))
        from PIL import Image

        size = (shape[1] or image.width, shape[0] or image.height)
        self._check_size(size[0] * size[1] * channels)
        if channels > 1 or image.mode not in ("I", "I;16"):
            image = image.convert(_MODES[channels])
        image = image.resize(size, Image.Resampling[self._interpolation.upper()])
        pixels: np.ndarray = np.asarray(image, np.float32) * self.options.get("rescale", 1)
        if len(shape) == 3:
            pixels = np.atleast_3d(pixels)
        return pixels.transpose(2, 0, 1) if channels_first else pixels

    def _run(self, stacked: dict[str, np.ndarray], count: int) -> list[Any]:
        layout = getattr(self.model, "input", None)
        arrays = list(stacked.values())
        if isinstance(layout, Mapping):
            given: Any = stacked
        else:
            given = arrays if isinstance(layout, (list, tuple)) else arrays[0]
        with self._keras.device(self._device_name):
            outputs = self.model.predict_on_batch(given)  # `predict` builds a data set each time.
        names = getattr(self.model, "output_names", None) or ()
        if isinstance(outputs, (list, tuple)) and len(set(names)) == len(outputs):
            outputs = dict(zip(names, outputs))
        return split_rows(outputs, count)

    def _refusal(self, error: Exception) -> str | None:
        if type(error).__name__ not in _REFUSALS:
            return None
        gist = _GIST.search(str(error))
        return (gist[1] or gist[2]).strip() if gist else str(error).strip().partition("\n")[0]


def _inputs_of(model: Any) -> list[Input]:
    tensors = getattr(model, "inputs", None)
    if not tensors:  # A subclass of keras.Model declares none.
        return [Input("input")]
    layout = getattr(model, "input", None)
    named = layout if isinstance(layout, Mapping) else {each.name: each for each in tensors}
    for name, tensor in named.items():
        if getattr(tensor, "dtype", "string") == "string":
            raise SetupError(
                f"The model's input {quote(name)} is not an array of numbers. "
                "Write a handler for it (surehand new NAME)."
            )
    return [Input(name, np.dtype(each.dtype), each.shape[1:]) for name, each in named.items()]
