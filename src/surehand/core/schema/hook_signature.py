"""Reads the signature of one hook: what it takes, its parameters, and what it returns."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Union

from surehand.core.errors import SetupError, summarize
from surehand.core.pieces import Done
from surehand.core.request import Request
from surehand.core.schema import annotations as ann
from surehand.core.schema.validators import UnsupportedType, Validator, validator_for

_EMPTY = inspect.Parameter.empty
_MAY_BE_ASYNC = ("preprocess", "postprocess")
_ITERATORS = (Generator, Iterable, Iterator)
_TYPES_BY_DEFAULT: dict[type, Any] = {bool: bool, int: Union[int, float], float: float, str: str}


class HookSignature:
    def __init__(self, cls: type, name: str, withheld: frozenset[str]) -> None:
        self.title = f"{cls.__name__}.{name}"
        function = getattr(cls, name)
        self.is_async = inspect.iscoroutinefunction(function)
        if not callable(function) or inspect.isasyncgenfunction(function):
            raise SetupError(f"{self.title} must be a method that returns its result.")
        if self.is_async and name not in _MAY_BE_ASYNC:
            raise SetupError(
                f"{self.title} must be a plain method, defined with def. "
                "Only load, preprocess and postprocess may be async."
            )
        self.namespace = getattr(inspect.unwrap(function), "__globals__", {})
        signature = inspect.signature(function)
        takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
        arguments = list(signature.parameters.values())[takes_self:]
        if not arguments or arguments[0].kind is inspect.Parameter.KEYWORD_ONLY:
            what = "a list of items" if name == "predict" else "one item"
            raise SetupError(f"{self.title} must take {what} after self.")
        self.incoming = Any if arguments[0].annotation is _EMPTY else arguments[0].annotation
        self.argument_names = set(signature.parameters)
        self.returns = signature.return_annotation
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in arguments)
        is_ready_made = self.namespace.get("__name__", "").startswith("surehand.")
        keywords = [
            each
            for each in arguments[1:]
            if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        ]
        self.request_arguments = tuple(
            each.name for each in keywords if self._is_request(each, in_list=name == "predict")
        )
        self.parameter_types = {
            each.name: _parameter_type(each)
            for each in keywords
            if each.name not in self.request_arguments
            and not (is_ready_made and each.name in withheld)
        }
        self.parameters = {
            name: (self.validator(annotation, name), signature.parameters[name].default)
            for name, annotation in self.parameter_types.items()
        }

    def _is_request(self, parameter: inspect.Parameter, in_list: bool) -> bool:
        try:
            annotation = self._without_none(parameter.annotation)
            is_list = ann.is_sequence(annotation)
            if is_list:
                annotation = self._without_none(ann.argument(annotation, 0))
        except Exception:
            return False  # Making its validator reports what is wrong with the annotation.
        if annotation is Request and is_list != in_list:
            reason = "a chunk holds the items of several requests" if in_list else "it has one item"
            wanted = "list[Request]" if in_list else "Request"
            raise SetupError(f"{self.title}: annotate {parameter.name} as {wanted}, as {reason}.")
        return annotation is Request

    def _without_none(self, annotation: Any) -> Any:
        annotation = ann.resolve(annotation, self.namespace)
        members = typing.get_args(annotation) if ann.is_union(annotation) else ()
        others = [each for each in members if each is not type(None)]
        return ann.resolve(others[0], self.namespace) if len(others) == 1 else annotation

    def validator(self, annotation: Any, subject: str, of_list: bool = False) -> Validator:
        try:
            if of_list:
                annotation = self.element(annotation)
            return validator_for(annotation, self.namespace)
        except SetupError:
            raise
        except UnsupportedType as error:
            raise SetupError(
                f"{self.title}: a request cannot carry {error}, the type of {subject}. Use str, "
                "bytes, dict, a number, a list, np.ndarray or a pydantic model, and convert it "
                "in preprocess."
            ) from None
        except Exception as error:
            raise SetupError(
                f"{self.title}: cannot read the annotation of {subject} ({summarize(error)}). "
                "Import or define its type at the top of the file."
            ) from error

    def element(self, annotation: Any) -> Any:
        """Return `T` for the annotation `list[T]`."""
        annotation = ann.resolve(annotation, self.namespace)
        if ann.is_sequence(annotation):
            return ann.argument(annotation, 0)
        if ann.is_anything(annotation):
            return Any
        raise SetupError(f"{self.title} takes and returns a list, so annotate it as list[...].")

    def piece(self) -> Any:
        """Return `T` if this is `stream`, and is annotated to yield `T` and perhaps `Done`."""
        annotation = ann.resolve(self.returns, self.namespace)
        if not self.title.endswith(".stream") or typing.get_origin(annotation) not in _ITERATORS:
            return Any
        piece = ann.resolve(ann.argument(annotation, 0), self.namespace)
        members = typing.get_args(piece) if ann.is_union(piece) else (piece,)
        others = [each for each in members if each not in (Done, type(None))]
        return others[0] if len(others) == 1 else Any


def joined_annotation(piece: Any, hook: HookSignature) -> Any:
    """Return the annotation of the answer that pieces of this type make."""
    piece = Any if piece is _EMPTY else ann.resolve(piece, hook.namespace)
    if ann.is_anything(piece) or ann.is_union(piece):
        return Any
    return str if ann.base_of(piece) is str else list[piece]


def _parameter_type(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is _EMPTY:
        return _TYPES_BY_DEFAULT.get(type(parameter.default), Any)
    return parameter.annotation
