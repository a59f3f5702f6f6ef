"""Converts answers to plain values, which any process can unpickle and any protocol can send."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import pathlib
import sys
import uuid
from collections.abc import Iterator, Mapping, Set
from itertools import islice
from typing import Any

from surehand.core.response import Response, is_image
from surehand.core.schema.raw import SCALAR_TYPES, datatype_of
from surehand.core.schema.text import MAX_NESTING

_MAX_ITERATOR_VALUES = 5_000_000  # An iterator may never end.


class UnsendableAnswer(TypeError):
    pass


def to_jsonable(answer: Any, depth: int = 0) -> Any:
    """Copy an answer into None, bool, int, float, str, bytes, list, dict, numpy and `Response`.

    It must be a copy, because a model may reuse its output buffer for the next chunk.
    """
    kind = type(answer)
    if kind in SCALAR_TYPES:
        return answer
    if depth > MAX_NESTING:
        raise UnsendableAnswer(
            f"a value that holds itself, or over {MAX_NESTING} levels of nesting"
        )
    if kind is dict:
        return {
            key if type(key) is str else _key(key): to_jsonable(each, depth + 1)
            for key, each in answer.items()
        }
    if kind is list or kind is tuple:
        return [
            each if type(each) in SCALAR_TYPES else to_jsonable(each, depth + 1) for each in answer
        ]
    numpy = sys.modules.get("numpy")
    if numpy and (kind is numpy.ndarray or isinstance(answer, numpy.generic)):
        if datatype_of(answer.dtype):
            return answer.copy()
        # A long double has no Python type, so it is narrowed first.
        wide = answer.astype(float) if answer.dtype.kind == "f" else answer
        return to_jsonable(wide.tolist(), depth + 1)
    if isinstance(answer, Response):  # The copy is no subclass, and its fields are checked again.
        return Response(answer.content, answer.content_type, answer.headers, answer.status)
    if is_image(answer):
        return Response(answer)
    return to_jsonable(_simplify(answer), depth + 1)


def _key(key: Any) -> str:
    simple = to_jsonable(key)
    simple = simple.tolist() if hasattr(simple, "tolist") else simple
    if simple is None or isinstance(simple, bool):
        return "null" if simple is None else str(simple).lower()
    if isinstance(simple, (str, int, float)):
        return str(simple)
    raise UnsendableAnswer(f"a dict with a {type(key).__name__} as a key")


def _simplify(answer: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch and isinstance(answer, torch.Tensor):
        return _from_tensor(answer.detach().cpu(), torch)
    if isinstance(answer, enum.Enum):
        return answer.value
    for builtin in (int, float, str):
        if isinstance(answer, builtin):
            return builtin(answer)
    if isinstance(answer, (bytes, bytearray, memoryview)):
        return bytes(answer)
    if isinstance(answer, Mapping):
        return dict(answer)
    if isinstance(answer, tuple) and hasattr(answer, "_asdict"):
        return answer._asdict()
    if isinstance(answer, (list, tuple, Set)):
        return list(answer)
    if isinstance(answer, (range, Iterator)):
        values = list(islice(answer, _MAX_ITERATOR_VALUES + 1))
        if len(values) > _MAX_ITERATOR_VALUES:
            raise UnsendableAnswer(f"an iterator of over {_MAX_ITERATOR_VALUES:,} values")
        return values
    if dataclasses.is_dataclass(answer) and not isinstance(answer, type):
        return {field.name: getattr(answer, field.name) for field in dataclasses.fields(answer)}
    if hasattr(answer, "model_dump"):
        return answer.model_dump()
    if isinstance(answer, (datetime.date, datetime.time)):
        return answer.isoformat()
    if isinstance(answer, decimal.Decimal):
        return float(answer)
    if isinstance(answer, (uuid.UUID, pathlib.PurePath)):
        return str(answer)
    if hasattr(answer, "__array__"):
        return sys.modules["numpy"].asarray(answer)
    raise UnsendableAnswer(f"a value of type {type(answer).__name__}")


def _from_tensor(tensor: Any, torch: Any) -> Any:
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()  # numpy has no bfloat16 or float8.
    return tensor.numpy() if "numpy" in sys.modules else tensor.tolist()
