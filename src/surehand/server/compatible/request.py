"""A request's fields, and turning them into the parameters that a handler declares."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

from surehand.core.errors import InvalidInput, nearest, quote
from surehand.core.protocol.v2 import ModelMetadata
from surehand.core.schema.validators import Validator, validator_for


class TaskRequest:
    """Each field is read once, by one of these methods, and `finish` refuses any that is left.

    A field that is null counts as left out. In a form, a file is a `Part`.
    """

    def __init__(self, id: str, fields: Mapping[str, Any], model: ModelMetadata) -> None:
        self.id = id
        self.model = model
        self.parameters: dict[str, Any] = {}
        """Those for the handler."""
        self._unread = {name: value for name, value in fields.items() if value is not None}
        self._known: list[str] = []
        self.ignore("model")

    def take(self, name: str, annotation: Any = Any, default: Any = None) -> Any:
        """Return a field, checked as a hook's parameter with this annotation would be."""
        self._known.append(name)
        if name not in self._unread:
            return default
        value = self._unread.pop(name)
        try:
            return value if annotation is Any else _validator(annotation)(value)
        except InvalidInput as error:
            raise InvalidInput(f"{name}{getattr(error, 'path', '')}: {error}") from None

    def require(self, name: str, annotation: Any = Any) -> Any:
        if name not in self._unread:
            raise InvalidInput(f'the request has no "{name}". Add it')
        return self.take(name, annotation)

    def ignore(self, *names: str) -> None:
        """Accept fields that cannot change the answer."""
        for name in names:
            self.take(name)

    def refuse(self, name: str, neutral: Collection[Any] = ()) -> None:
        """Refuse a field that is not supported, unless it has a value that changes nothing."""
        value = self.take(name)
        if value is not None and value not in neutral:
            raise InvalidInput(f'"{name}" is not supported. Leave it out')

    def declares(self, parameter: str) -> bool:
        return parameter in self.model.interface.parameters

    def pass_on(
        self, name: str, value: Any, parameter: str = "", neutral: Collection[Any] = ()
    ) -> None:
        """Give the value of the field `name` to the handler, as `parameter` if the names differ.

        If the handler has no such parameter, the value must be None or a neutral one.
        """
        parameter = parameter or name
        if value is None:
            return
        if self.declares(parameter):
            self.parameters[parameter] = value
        elif value not in neutral:
            raise InvalidInput(
                f'model {quote(self.model.name)} does not support "{name}", as its handler has no '
                f"parameter {parameter}. Leave it out"
            )

    def finish(self) -> None:
        for name in self._unread:
            match = nearest(name, self._known)
            advice = f'Did you mean "{match}"?' if match else "Leave it out"
            raise InvalidInput(f"the field {quote(name)} is not supported. {advice}")


@functools.cache
def _validator(annotation: Any) -> Validator:
    return validator_for(annotation, {})
