"""Reads annotations alike on every supported Python, without importing their libraries."""

from __future__ import annotations

import ast
import collections.abc
import dataclasses
import sys
import types
import typing
from typing import Any

_UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
_SEQUENCES = (list, collections.abc.Sequence, collections.abc.Iterable, collections.abc.Iterator)
_MAPPINGS = (dict, collections.abc.Mapping)
_WRAPPERS = ("Annotated", "Required", "NotRequired", "ReadOnly")


class _SpellOutUnions(ast.NodeTransformer):
    """Rewrites `int | None` as a `Union`, because Python 3.9 cannot evaluate the former."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.BitOr):
            return node
        members = ast.Tuple([node.left, node.right], ast.Load())
        return ast.Subscript(ast.Name("__union__", ast.Load()), members, ast.Load())


def resolve(annotation: Any, namespace: dict[str, Any], metadata: list[Any] | None = None) -> Any:
    """Evaluate an annotation written as text, and strip wrappers that do not change the type.

    The extra arguments of `Annotated` are appended to `metadata`.
    """
    while True:
        origin = typing.get_origin(annotation)
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        elif isinstance(annotation, str):
            tree = _SpellOutUnions().visit(ast.parse(annotation, mode="eval"))
            code = compile(ast.fix_missing_locations(tree), "<annotation>", "eval")
            annotation = eval(code, namespace, {"__union__": typing.Union})
        elif getattr(origin, "_name", getattr(origin, "__name__", None)) in _WRAPPERS:
            annotation, *rest = typing.get_args(annotation)
            if metadata is not None:
                metadata += rest
        elif hasattr(annotation, "__supertype__"):
            annotation = annotation.__supertype__
        elif type(origin or annotation).__name__ == "TypeAliasType":
            aliased = annotation.__value__
            annotation = aliased[typing.get_args(annotation)] if origin else aliased
        else:
            return type(None) if annotation is None else annotation


def base_of(annotation: Any) -> Any:
    """Return the class without its arguments, such as `list` for `list[int]`."""
    return typing.get_origin(annotation) or annotation


def argument(annotation: Any, position: int) -> Any:
    arguments = typing.get_args(annotation)
    return arguments[position] if position < len(arguments) else Any


def is_anything(annotation: Any) -> bool:
    return annotation is Any or annotation is object or isinstance(annotation, typing.TypeVar)


def is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in _UNIONS


def is_sequence(annotation: Any) -> bool:
    return base_of(annotation) in _SEQUENCES


def is_mapping(annotation: Any) -> bool:
    return base_of(annotation) in _MAPPINGS


def is_subclass(annotation: Any, module: str, name: str) -> bool:
    """Tell whether an annotation derives from a library's class, without importing the library."""
    parent = getattr(sys.modules.get(module), name, None)
    base = base_of(annotation)
    return parent is not None and isinstance(base, type) and issubclass(base, parent)


def array_dtype(annotation: Any) -> Any:
    """Return the dtype in `NDArray[np.float32]`, or None if the annotation names none."""
    scalar = argument(argument(annotation, 1), 0)
    numpy = sys.modules["numpy"]
    return numpy.dtype(scalar) if scalar in numpy.sctypeDict.values() else None


def record_fields(annotation: Any) -> dict[str, Any] | None:
    """Return the unresolved field types of a TypedDict, a dataclass or a pydantic model."""
    if not isinstance(annotation, type):
        return None
    if is_subclass(annotation, "pydantic", "BaseModel"):
        declared = getattr(annotation, "model_fields", {})
        written = {name: field.annotation for name, field in declared.items()}
    elif dataclasses.is_dataclass(annotation):
        written = {field.name: field.type for field in dataclasses.fields(annotation)}
    elif hasattr(annotation, "__required_keys__"):
        written = annotation.__annotations__
    else:
        return None
    return written


def required_keys(annotation: Any) -> list[str]:
    """Return the keys that a TypedDict requires. Any other annotation has none."""
    # Under `from __future__ import annotations`, a TypedDict does not see NotRequired itself.
    return [
        key
        for key in getattr(annotation, "__required_keys__", ())
        if "NotRequired[" not in str(annotation.__annotations__[key])
    ]


def required_fields(dataclass: Any) -> list[str]:
    return [
        field.name
        for field in dataclasses.fields(dataclass)
        if field.init and field.default is field.default_factory is dataclasses.MISSING
    ]


def namespace_of(cls: type) -> dict[str, Any]:
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})
