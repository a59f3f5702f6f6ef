"""The v2 datatypes that a handler's return annotation promises."""

from __future__ import annotations

import sys
import typing
from typing import Any

from surehand.core.schema import annotations as ann
from surehand.core.schema.raw import datatype_of

ANY_OUTPUT = "*"
SOLE_OUTPUT = "predictions"

_DATATYPES = {bool: "BOOL", int: "INT64", float: "FP64", str: "BYTES", bytes: "BYTES"}


def declared_outputs(answer: Any, namespace: dict[str, Any]) -> dict[str, str]:
    """Datatypes by output name, for the annotation of one answer."""
    answer = ann.resolve(answer, namespace)
    fields = ann.record_fields(answer)
    if fields is not None:
        namespace = ann.namespace_of(answer)
    else:
        is_dict = ann.is_mapping(answer)
        fields = {ANY_OUTPUT: ann.argument(answer, 1)} if is_dict else {SOLE_OUTPUT: answer}
    datatypes = {name: _datatype(each, namespace) for name, each in fields.items()}
    return {name: datatype for name, datatype in datatypes.items() if datatype}


def _datatype(annotation: Any, namespace: dict[str, Any]) -> str | None:
    annotation = ann.resolve(annotation, namespace)
    if ann.is_sequence(annotation):
        return _datatype(ann.argument(annotation, 0), namespace)
    if ann.is_union(annotation):
        return "FP64" if set(typing.get_args(annotation)) == {int, float} else None
    if ann.is_subclass(annotation, "numpy", "ndarray"):
        dtype = ann.array_dtype(annotation)
        return None if dtype is None else datatype_of(dtype)
    if ann.is_subclass(annotation, "numpy", "generic"):
        return datatype_of(sys.modules["numpy"].dtype(annotation))
    return _DATATYPES.get(ann.base_of(annotation))
