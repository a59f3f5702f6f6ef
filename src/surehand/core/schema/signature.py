"""Reads a handler's signatures once, to learn its item type, parameters and outputs."""

from __future__ import annotations

import inspect
import pickle
import sys
import typing
from collections.abc import Hashable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Callable, TypeVar

from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.core.schema import annotations as ann
from surehand.core.schema.hook_signature import HookSignature, joined_annotation
from surehand.core.schema.item_types import ItemTypes, item_types_of
from surehand.core.schema.raw import SCALAR_TYPES, LooseText, datatype_of, to_python
from surehand.core.schema.validators import Validator

HOOKS = ("preprocess", "cost", "predict", "postprocess")
_WITHHELD = "_Signature__withheld"
_EMPTY = inspect.Parameter.empty
_Function = TypeVar("_Function", bound=Callable[..., Any])

ANY_OUTPUT = "*"
SOLE_OUTPUT = "predictions"

_DATATYPES = {bool: "BOOL", int: "INT64", float: "FP64", str: "BYTES", bytes: "BYTES"}


def placeholder(hook: _Function) -> _Function:
    """Marks a base class's hook that does nothing, so that the engine can skip it."""
    vars(hook)["_is_placeholder"] = True
    return hook


def defines(cls: type, hook: str) -> bool:
    return not getattr(getattr(cls, hook), "_is_placeholder", False)


def is_stream_handler(cls: type) -> bool:
    return getattr(cls, "_is_surehand_stream_handler", False)


def model_hook(cls: type) -> str | None:
    """Name the hook that gets the preprocessed items, if the class defines it."""
    names = ("start_stream", "stream") if is_stream_handler(cls) else ("predict",)
    return next((name for name in names if defines(cls, name)), None)


def _check_stream_hooks(cls: type) -> None:
    name = cls.__name__
    if defines(cls, "predict"):
        raise SetupError(
            f"{name} is a StreamHandler, so its predict would never be called. "
            "Move that code to stream, or subclass Handler."
        )
    if not model_hook(cls):
        raise SetupError(f"{name} has no stream method. Add stream(self, item), and yield in it.")
    for hook in ("stream", "start_stream", "step_streams", "release_stream", "postprocess"):
        function = getattr(cls, hook)
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise SetupError(
                f"{name}.{hook} must be a plain method, defined with def. "
                "In a StreamHandler, only load and preprocess may be async."
            )


def withhold_parameters(handler: Any, names: Iterable[str]) -> None:
    """Name, during `load`, the parameters of a ready-made handler that its model cannot use.

    They become unknown parameters, and no error offers them. A subclass's own hooks keep theirs.
    """
    vars(handler)[_WITHHELD] = frozenset(names)


def withheld_parameters(handler: Any) -> frozenset[str]:
    names: frozenset[str] = getattr(handler, "__dict__", {}).get(_WITHHELD, frozenset())
    return names


@dataclass(frozen=True)
class Interface:
    """What the front end, which never imports the handler, needs to know about it."""

    parameters: frozenset[str] = frozenset()
    outputs: Mapping[str, str] = field(default_factory=dict)
    items: ItemTypes = field(default_factory=ItemTypes)
    needs_headers: bool = False
    """Whether a hook takes a `Request`. If none does, the workers are not sent the headers."""
    streams: bool = False
    """Whether the handler can send an answer in pieces."""


@dataclass(frozen=True)
class Arguments:
    """A request's validated parameters, grouped by the hook that takes them."""

    by_hook: Mapping[str, Mapping[str, Any]]
    key: Hashable
    """Two requests may share a chunk only if their keys are equal."""
    mutable: frozenset[str]
    """The parameters that hold lists or objects. Each call of a hook gets its own copy."""

    def for_hook(self, hook: str) -> Mapping[str, Any]:
        if not self.mutable:
            return self.by_hook[hook]
        given = self.by_hook[hook].items()
        return {name: deepcopy(each) if name in self.mutable else each for name, each in given}


class Signature:
    def __init__(self, cls: type, withheld: frozenset[str] = frozenset()) -> None:
        self.is_stream_handler = is_stream_handler(cls)
        """If so, this class files `start_stream` or `stream` under the name "predict"."""
        if self.is_stream_handler:
            _check_stream_hooks(cls)
        elif not defines(cls, "predict"):
            other = " To use its stream, subclass StreamHandler." if hasattr(cls, "stream") else ""
            raise SetupError(
                f"{cls.__name__} has no predict method. Add predict(self, items).{other}"
            )
        self._withheld = withheld
        methods = {**{name: name for name in HOOKS}, "predict": model_hook(cls) or "predict"}
        self._hooks = {
            name: HookSignature(cls, method, withheld)
            for name, method in methods.items()
            if defines(cls, method)
        }
        self.hooks = frozenset(self._hooks)
        self.async_hooks = frozenset(name for name, hook in self._hooks.items() if hook.is_async)
        self.request_arguments = {
            name: hook.request_arguments
            for name, hook in self._hooks.items()
            if hook.request_arguments
        }
        """The names of the arguments that get a `Request`, for each hook that has any."""
        first = self._hooks.get("preprocess") or self._hooks["predict"]
        takes_list = "preprocess" not in self.hooks and not self.is_stream_handler
        validate = first.validator(first.incoming, "its input", takes_list)
        item = first.element(first.incoming) if takes_list else first.incoming
        self.item_annotation = item, first.namespace
        """The annotation of one item, and the namespace to resolve it in."""
        self.answer_annotation = self._answer_annotation()
        items = item_types_of(item, first.namespace)
        self.validate_item = items.unwrapping(validate)
        defaults = [
            (name, default)
            for hook in self._hooks.values()
            for name, (_, default) in hook.parameters.items()
        ]
        self.required = sorted({name for name, default in defaults if default is _EMPTY})
        names = frozenset(name for name, _ in defaults)
        taken = [hook.argument_names for hook in self._hooks.values() if hook.takes_any]
        self.reserved_names = set().union(*taken) - names if taken else None
        """The names that `**kwargs` cannot take, or None if no hook has `**kwargs`."""
        self.interface = Interface(names, self._outputs(), items, bool(self.request_arguments))
        self._default_arguments = None if self.required else self._bind({})

    def _answer_annotation(self) -> tuple[Any, dict[str, Any]]:
        last = self._hooks.get("postprocess") or self._hooks["predict"]
        try:
            if self.is_stream_handler:
                answer = joined_annotation(
                    last.returns if "postprocess" in self.hooks else last.piece(), last
                )
            else:
                answer = last.returns if "postprocess" in self.hooks else last.element(last.returns)
        except Exception:
            answer = Any
        return answer, last.namespace

    def _outputs(self) -> dict[str, str]:
        try:
            return declared_outputs(*self.answer_annotation)
        except Exception:
            return {}  # The datatypes then come from the answers, as they do with no annotation.

    def parameter_declarations(self) -> dict[str, list[tuple[Any, dict[str, Any], Any]]]:
        """Return each parameter's annotation, namespace and default in each hook that takes it."""
        declarations: dict[str, list[tuple[Any, dict[str, Any], Any]]] = {}
        for hook in self._hooks.values():
            for name, (_, default) in hook.parameters.items():
                declaration = hook.parameter_types[name], hook.namespace, default
                declarations.setdefault(name, []).append(declaration)
        return declarations

    def bind(self, given: Mapping[str, Any]) -> Arguments:
        return (
            self._bind(given) if given or not self._default_arguments else self._default_arguments
        )

    def _bind(self, given: Mapping[str, Any]) -> Arguments:
        known = self.interface.parameters
        others = {
            name: to_python(value)
            for name, value in given.items()
            if name not in known and not (value is None and name in self._withheld)
        }
        for name in others:
            if self.reserved_names is None or name in self.reserved_names:
                raise InvalidInput(f"unknown parameter {quote(name)}. {suggest(name, known)}")
        by_hook: dict[str, dict[str, Any]] = {name: {} for name in HOOKS}
        key = [(name, _frozen(value)) for name, value in sorted(others.items())]
        for hook_name, hook in self._hooks.items():
            by_hook[hook_name].update(others if hook.takes_any else {})
            for name, (validate, default) in hook.parameters.items():
                value = _validate_parameter(name, given, validate, default)
                by_hook[hook_name][name] = value
                is_default = value is default and type(value) not in SCALAR_TYPES
                key.append((name, None if is_default else _frozen(value)))
        mutable = frozenset(
            name
            for values in by_hook.values()
            for name, value in values.items()
            if name in given and type(value) not in SCALAR_TYPES
        )
        return Arguments(by_hook, tuple(key), mutable)


def _validate_parameter(
    name: str, given: Mapping[str, Any], validate: Validator, default: Any
) -> Any:
    if name not in given:
        if default is _EMPTY:
            raise InvalidInput(f'the parameter "{name}" is required. Add it to "parameters"')
        return default
    value = given[name]
    if value is None and default is None:
        return None
    try:
        return validate(LooseText(value) if isinstance(value, str) else value)
    except InvalidInput as error:
        raise InvalidInput(f"parameters.{name}{getattr(error, 'path', '')}: {error}") from None


def _frozen(value: Any) -> Hashable:
    if type(value) in SCALAR_TYPES:
        return type(value).__name__, value
    try:
        return pickle.dumps(value)
    except Exception:
        return object()  # The value cannot be compared, so this request shares no chunk.


def declared_outputs(answer: Any, namespace: dict[str, Any]) -> dict[str, str]:
    """Return the v2 datatype of each output that the annotation of one answer declares."""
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
