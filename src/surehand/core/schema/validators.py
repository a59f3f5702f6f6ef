"""Turns an annotation into a validator: a function that checks a value and converts it.

A validator never returns a container that it was given. The raw item stays as it was sent, so it
can be validated again after a handler has changed its copy and then failed.
"""

from __future__ import annotations

import dataclasses
import enum
import json
import sys
import typing
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, Any, Callable, get_args

from surehand.core.errors import InvalidInput, shorten
from surehand.core.schema import annotations as ann
from surehand.core.schema import scalars
from surehand.core.schema.raw import (
    STRUCT_CODES,
    Form,
    LooseText,
    TensorRow,
    cast_if_it_fits,
    to_python,
)
from surehand.core.schema.scalars import (
    Mismatch,
    at,
    expected,
    parsed,
    parsed_container,
    single,
    validate_bytes,
)

Validator = Callable[[Any], Any]

_SCALAR_VALIDATORS: dict[Any, Validator] = {
    str: scalars.validate_text,
    bytes: scalars.validate_bytes,
    bool: scalars.validate_bool,
    int: scalars.validate_int,
    float: scalars.validate_float,
    type(None): scalars.validate_null,
}
_PLAIN_TYPES: dict[type, type] = {LooseText: str, Form: dict}

_CHECKING_PACKAGES = ("pydantic", "annotated_types")


class UnsupportedType(TypeError):
    """No request can be turned into this type."""


def validator_for(annotation: Any, namespace: dict[str, Any]) -> Validator:
    metadata: list[Any] = []
    annotation = ann.resolve(annotation, namespace, metadata)
    return _with_constraints(_validator_for_bare(annotation, namespace), annotation, metadata)


def _validator_for_bare(annotation: Any, namespace: dict[str, Any]) -> Validator:
    base, arguments = ann.base_of(annotation), typing.get_args(annotation)
    if ann.is_anything(annotation):
        return to_python
    if ann.is_union(annotation):
        bases = [ann.base_of(ann.resolve(each, namespace)) for each in arguments]
        return _union(list(zip(bases, (validator_for(each, namespace) for each in arguments))))
    if base is typing.Literal:
        return _choice([(each, each) for each in arguments])
    if base in _SCALAR_VALIDATORS:
        return _SCALAR_VALIDATORS[base]
    if base is tuple and arguments and arguments[-1] is not ...:
        return _fixed_tuple([validator_for(each, namespace) for each in arguments])
    if base is tuple or ann.is_sequence(annotation):
        validate_list = _list(validator_for(ann.argument(annotation, 0), namespace))
        return (lambda value: tuple(validate_list(value))) if base is tuple else validate_list
    if ann.is_mapping(annotation):
        return _object({}, validator_for(ann.argument(annotation, 1), namespace), required=())
    return _class_validator(annotation)


def _class_validator(annotation: Any) -> Validator:
    if ann.is_subclass(annotation, "numpy", "ndarray"):
        return _array(ann.array_dtype(annotation))
    if ann.is_subclass(annotation, "pydantic", "BaseModel"):
        return _pydantic_validator(annotation)
    if ann.is_subclass(annotation, "enum", "Enum"):
        members: Sequence[enum.Enum] = list(annotation)
        return _choice([(member.value, member) for member in members])
    fields = ann.record_fields(annotation)
    if fields is None:
        raise UnsupportedType(getattr(annotation, "__name__", str(annotation)))
    namespace = ann.namespace_of(annotation)
    validators = {name: validator_for(each, namespace) for name, each in fields.items()}
    if dataclasses.is_dataclass(annotation):
        return _dataclass(annotation, validators)
    return _object(validators, to_python, ann.required_keys(annotation))


def _elements(value: Any) -> Sequence[Any]:
    value = parsed_container(value)
    if isinstance(value, TensorRow):
        value = value.nested()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, (list, tuple)):
        raise expected("a list", value)
    return value


def _list(validate: Validator) -> Validator:
    return lambda value: [at(index, validate, each) for index, each in enumerate(_elements(value))]


def _fixed_tuple(validators: list[Validator]) -> Validator:
    def validate(value: Any) -> tuple[Any, ...]:
        elements = _elements(value)
        if len(elements) != len(validators):
            raise expected(f"a list of {len(validators)}", elements)
        return tuple(at(index, each, elements[index]) for index, each in enumerate(validators))

    return validate


def _object(
    validators: Mapping[str, Validator], validate_other: Validator, required: Sequence[str]
) -> Validator:
    def validate(value: Any) -> dict[str, Any]:
        sent = scalars.single(value)
        value = parsed_container(sent)
        if isinstance(value, list) and type(sent) is bytes:
            raise Mismatch(
                "expected an object, got a file that holds a list. A file is one item: "
                "send several as the body, with Content-Type: application/json"
            )
        if not isinstance(value, dict):
            raise expected("an object", value)
        missing = sorted(key for key in required if key not in value)
        if missing:
            raise Mismatch(f'the key "{missing[0]}" is missing')
        return {
            key: at(key, validators.get(key, validate_other), each) for key, each in value.items()
        }

    return validate


def _dataclass(cls: Any, validators: Mapping[str, Validator]) -> Validator:
    fields = [field for field in dataclasses.fields(cls) if field.init]
    validate_object = _object(validators, to_python, ann.required_fields(cls))

    def validate(value: Any) -> Any:
        if isinstance(value, cls):
            return dataclasses.replace(value)
        given = validate_object(value)
        try:
            return cls(**{field.name: given[field.name] for field in fields if field.name in given})
        except ValueError as error:  # The dataclass's `__post_init__` refused the values.
            raise Mismatch(shorten(str(error), 300)) from None

    return validate


def _union(members: list[tuple[Any, Validator]]) -> Validator:
    def validate(value: Any) -> Any:
        problems, own = [], _PLAIN_TYPES.get(type(value), type(value))
        # The member of the value's own type goes first, so that `str | bytes` keeps each as it is.
        for _, validate_member in sorted(members, key=lambda member: member[0] is not own):
            try:
                return validate_member(value)
            except InvalidInput as problem:
                problems.append(problem)
        # Prefer the error of a member that accepted the outer type, since it is more specific.
        wanted = [getattr(problem, "wanted", None) for problem in problems]
        if None in wanted:
            raise problems[wanted.index(None)]
        raise expected(" or ".join(dict.fromkeys(map(str, wanted))), value)

    return validate


def _choice(choices: list[tuple[Any, Any]]) -> Validator:
    """Each choice pairs what a request sends with what the handler gets."""
    wanted = "one of " + ", ".join(json.dumps(sent, default=str) for sent, _ in choices)

    def validate(value: Any) -> Any:
        value = scalars.single(value)
        for candidate in (to_python(value), parsed(value)):
            for sent, result in choices:
                if candidate is result or (type(candidate) is type(sent) and candidate == sent):
                    return result
        # JSON has one kind of number, and JavaScript writes 1.0 as 1.
        if type(candidate) in (int, float):
            for sent, result in choices:
                if type(sent) in (int, float) and candidate == sent:
                    return result
        raise expected(wanted, value)

    return validate


def _array(dtype: Any) -> Validator:
    numpy = sys.modules["numpy"]

    def validate(value: Any) -> Any:
        if isinstance(value, TensorRow) and isinstance(value.data, bytes):
            flat = numpy.frombuffer(value.data, "<" + STRUCT_CODES[value.datatype])
            array = flat.reshape(value.shape).copy()
        else:
            value = scalars.single(value) if isinstance(value, TensorRow) else value
            value = parsed_container(value)
            _check_numbers(value, "an array of numbers")
            try:
                array = numpy.array(value)
            except ValueError:
                raise Mismatch("expected an array, but its rows differ in length") from None
        if array.dtype.kind not in "biuf":
            raise expected("an array of numbers", value)
        if dtype is None:
            return array
        converted = cast_if_it_fits(array, dtype)
        if converted is None:
            raise Mismatch(f"expected an array of {dtype.name}, but some values do not fit")
        return converted

    return validate


def _check_numbers(value: Any, wanted: str = "a number") -> None:
    """Refuse text first, because numpy would widen every element to the longest string."""
    if isinstance(value, (list, tuple)):
        if not set(map(type, value)) <= {int, float, bool}:
            for index, each in enumerate(value):
                at(index, _check_numbers, each)
    elif not isinstance(value, (int, float)) and not hasattr(value, "dtype"):
        raise expected(wanted, value)


def _pydantic_validator(model: Any) -> Callable[[Any], Any]:
    def validate(value: Any) -> Any:
        if isinstance(value, model):
            return value.model_copy(deep=True)
        return _checked(model.model_validate, _with_bytes(model, parsed_container(single(value))))

    return validate


def _with_constraints(
    validate: Callable[[Any], Any], annotation: Any, metadata: list[Any]
) -> Callable[[Any], Any]:
    """Add pydantic's constraints, as in `Annotated[int, Field(gt=0)]`. Ignore other metadata."""
    checks = constraints_among(metadata)
    if not checks:
        return validate
    from pydantic import TypeAdapter

    arguments: Any = (annotation, *checks)
    adapter: Any = TypeAdapter(Annotated[arguments])
    return lambda value: _checked(adapter.validate_python, validate(value))


def constraints_among(metadata: list[Any]) -> list[Any]:
    return [each for each in metadata if type(each).__module__.startswith(_CHECKING_PACKAGES)]


def _checked(validate: Callable[[Any], Any], value: Any) -> Any:
    try:
        return validate(value)
    except sys.modules["pydantic"].ValidationError as error:
        first = error.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        raise Mismatch(shorten(first["msg"], 300), shorten("".join(steps), 200)) from None


def _with_bytes(annotation: Any, value: Any) -> Any:
    """Decode the base64 in `bytes` fields, which pydantic would keep as literal characters."""
    if ann.is_union(annotation) and value is not None:
        members = [each for each in get_args(annotation) if each is not type(None)]
        annotation = members[0] if len(members) == 1 else Any
    if annotation is bytes:
        return validate_bytes(value)
    if ann.is_sequence(annotation) and type(value) is list:
        validate = partial(_with_bytes, ann.argument(annotation, 0))
        return [at(index, validate, each) for index, each in enumerate(value)]
    if ann.is_subclass(annotation, "pydantic", "BaseModel") and isinstance(value, dict):
        fields = {
            field.alias or name: field.annotation
            for name, field in annotation.model_fields.items()
            # pydantic decodes a Base64Bytes field itself.
            if not any(hasattr(each, "encoder") for each in field.metadata)
        }
        return {
            key: at(key, partial(_with_bytes, fields.get(key)), each) for key, each in value.items()
        }
    return to_python(value)
