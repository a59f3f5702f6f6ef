"""Copies an answer that has to outlast its chunk."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import UserDict
from typing import Any

from surehand.core.response import is_image
from surehand.core.schema.raw import SCALAR_TYPES

_MAX_DEPTH = 20


def copy_arrays(answer: Any, depth: int = 0) -> Any:
    """Copy an answer's arrays and containers, because the next chunk may reuse their memory.

    `deepcopy` would copy the whole chunk's tensor for each of its rows.
    """
    kind, numpy, torch = type(answer), sys.modules.get("numpy"), sys.modules.get("torch")
    if kind in SCALAR_TYPES or depth > _MAX_DEPTH:
        return answer
    if torch and isinstance(answer, torch.Tensor):
        return answer.clone()
    if kind is memoryview:
        return memoryview(answer.tobytes()).cast(answer.format, answer.shape)
    is_pandas = hasattr(kind, "iloc")
    is_array = kind is bytearray or (numpy and isinstance(answer, numpy.ndarray))
    if is_array or is_pandas or is_image(answer):  # An image may share an array's memory.
        return answer.copy()
    if kind in (list, tuple):
        return kind(copy_arrays(each, depth + 1) for each in answer)
    if isinstance(answer, tuple) and hasattr(kind, "_make"):
        return kind._make(copy_arrays(each, depth + 1) for each in answer)
    if isinstance(answer, (dict, UserDict)):
        copied = copy.copy(answer)
        for key, each in answer.items():
            copied[key] = copy_arrays(each, depth + 1)
        return copied
    if dataclasses.is_dataclass(kind):
        copied = copy.copy(answer)
        for field in dataclasses.fields(answer):
            value = copy_arrays(getattr(answer, field.name), depth + 1)
            object.__setattr__(copied, field.name, value)
        return copied
    return answer
