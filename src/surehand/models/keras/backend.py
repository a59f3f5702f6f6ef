"""Importing Keras on the right back end, and naming a device as that back end does."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import Any

from surehand.core.errors import SetupError, quote, suggest
from surehand.models.base import require

_BACKENDS = ("tensorflow", "torch", "jax")


def import_keras(backend: str | None) -> Any:
    """Keras reads its back end once, when it is first imported."""
    if backend is not None:
        if backend not in _BACKENDS:
            hint = suggest(backend, _BACKENDS)
            raise SetupError(f"handler: unknown backend {quote(backend)}. {hint}")
        os.environ["KERAS_BACKEND"] = backend
    elif not find_spec("tensorflow"):
        os.environ.setdefault("KERAS_BACKEND", "torch")
    # Otherwise the first worker takes all the memory of every GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    keras = require("keras", extra="keras")
    if backend not in (None, keras.config.backend()):
        raise SetupError(
            f"handler: backend is {backend}, but Keras was already imported on "
            f"{keras.config.backend()}. Set KERAS_BACKEND instead."
        )
    return keras


def device_name(keras: Any, device: str) -> str:
    backend = keras.config.backend()
    if backend == "torch":
        return device
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return "cpu:0"
    # TensorFlow would run on the CPU without a word.
    if int(index) >= len(keras.distribution.list_devices("gpu")):
        raise SetupError(
            f"device is {device}, but {backend} sees no such GPU. "
            "Install its GPU build, or set device to cpu."
        )
    return f"gpu:{index}"
