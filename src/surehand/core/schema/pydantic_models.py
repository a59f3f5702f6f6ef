"""Readers that leave the checking to pydantic, where a handler has imported it."""

from __future__ import annotations

import sys
from functools import partial
from typing import Annotated, Any, Callable, get_args

from surehand.core.errors import shorten
from surehand.core.schema import annotations as ann
from surehand.core.schema.raw import to_python
from surehand.core.schema.scalars import Mismatch, at, parsed_container, single, validate_bytes

_CHECKING_PACKAGES = ("pydantic", "annotated_types")


def model_reader(model: Any) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if isinstance(value, model):
            return value.model_copy(deep=True)
        return _checked(model.model_validate, _with_bytes(model, parsed_container(single(value))))

    return read


def with_checks(
    read: Callable[[Any], Any], annotation: Any, notes: list[Any]
) -> Callable[[Any], Any]:
    """Apply what `Annotated[int, Field(gt=0)]` says. Other notes are not checks."""
    checks = [note for note in notes if type(note).__module__.startswith(_CHECKING_PACKAGES)]
    if not checks:
        return read
    from pydantic import TypeAdapter

    arguments: Any = (annotation, *checks)
    adapter: Any = TypeAdapter(Annotated[arguments])
    return lambda value: _checked(adapter.validate_python, read(value))


def _checked(validate: Callable[[Any], Any], value: Any) -> Any:
    try:
        return validate(value)
    except sys.modules["pydantic"].ValidationError as error:
        first = error.errors()[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
        raise Mismatch(shorten(first["msg"], 300), shorten("".join(steps), 200)) from None


def _with_bytes(annotation: Any, value: Any) -> Any:
    """pydantic would give a `bytes` field the letters of its base64."""
    if ann.is_union(annotation) and value is not None:
        members = [each for each in get_args(annotation) if each is not type(None)]
        annotation = members[0] if len(members) == 1 else Any
    if annotation is bytes:
        return validate_bytes(value)
    if ann.is_sequence(annotation) and type(value) is list:
        read = partial(_with_bytes, ann.argument(annotation, 0))
        return [at(index, read, each) for index, each in enumerate(value)]
    if ann.is_subclass(annotation, "pydantic", "BaseModel") and isinstance(value, dict):
        fields = {
            field.alias or name: field.annotation
            for name, field in annotation.model_fields.items()
            if not any(hasattr(note, "encoder") for note in field.metadata)  # Base64Bytes
        }
        return {
            key: at(key, partial(_with_bytes, fields.get(key)), each) for key, each in value.items()
        }
    return to_python(value)
