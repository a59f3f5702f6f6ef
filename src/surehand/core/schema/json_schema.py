"""Turns annotations into JSON Schema (draft 2020-12).

A request's schema allows only what `validators` accepts, though that accepts more. An answer's
schema allows all that `to_jsonable` makes of the type. A type that is not understood gives `{}`.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import json
import pathlib
import re
import sys
import typing
import uuid
from collections.abc import Collection, Iterable, Iterator, Set
from contextlib import suppress
from typing import Annotated, Any

from surehand.core.response import Response
from surehand.core.schema import annotations as ann
from surehand.core.schema.answers import to_jsonable
from surehand.core.schema.validators import constraints_among, validator_for

Schema = dict[str, Any]

DEFINITIONS = "#/$defs/"
BASE64: Schema = {
    "type": "string",
    "contentEncoding": "base64",
    "pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
}
BYTES_ANSWER: Schema = {"type": "object", "required": ["b64"], "properties": {"b64": BASE64}}
RESPONSE_ANSWER: Schema = {
    "type": "object",
    "required": ["b64", "content_type"],
    "properties": {"b64": BASE64, "content_type": {"type": "string"}},
}
MAX_VALUE_LENGTH = 4096
"""An example or a default is left out if its JSON is longer than this."""

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_SENT_AS_TEXT = (datetime.date, datetime.time, uuid.UUID, pathlib.PurePath)


def as_json(value: Any) -> list[Any]:
    """Return the value as JSON in a list of one, or an empty list if it is long or is not JSON."""
    if isinstance(value, Iterator):  # Reading it would use it up.
        return []
    with suppress(Exception):
        text = ""
        for piece in _ENCODER.iterencode(to_jsonable(value)):
            text += piece
            if len(text) > MAX_VALUE_LENGTH:
                return []
        return [json.loads(text)]
    return []


def _short_list(array: Any) -> Any:
    if array.size > MAX_VALUE_LENGTH:
        raise ValueError("the array is too long to show")
    return array.tolist()


_ENCODER = json.JSONEncoder(allow_nan=False, default=_short_list)


def default_keyword(default: Any, annotation: Any, namespace: dict[str, Any]) -> Schema:
    """Leave out a default that the type refuses, as viewers and generated clients would send it."""
    for shown in as_json(default):
        with suppress(Exception):
            validator_for(annotation, namespace)(shown)
            return {"default": shown}
    return {}


def any_of(members: Iterable[Schema]) -> Schema:
    distinct: list[Schema] = []
    for member in members:
        for each in member["anyOf"] if list(member) == ["anyOf"] else [member]:
            if each not in distinct:
                distinct.append(each)
    if {} in distinct or not distinct:
        return {}
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def alternatives(schema: Schema, definitions: dict[str, Schema]) -> list[Schema]:
    """Return the members of a union, or the schema alone, with their references followed."""
    schema = definitions.get(schema.get("$ref", "").removeprefix(DEFINITIONS), schema)
    members = schema.get("anyOf") or schema.get("oneOf")
    if len(schema.get("allOf", ())) == 1:  # Older releases of pydantic wrap a reference in this.
        members = schema["allOf"]
    if not members:
        return [schema]
    return [each for member in members for each in alternatives(member, definitions)]


def object_schema(properties: dict[str, Schema], required: Collection[str]) -> Schema:
    names = [name for name in properties if name in required]
    return {"type": "object", "properties": properties, **({"required": names} if names else {})}


def array_schema(elements: Schema, length: int | None = None) -> Schema:
    bounds = {} if length is None else {"minItems": length, "maxItems": length}
    return {"type": "array", "items": elements, **bounds}


def element_schema(dtype: Any) -> Schema:
    """Describe one element of a numpy array in a request. `format` is the dtype's name."""
    numpy = sys.modules["numpy"]
    if dtype is None or dtype.kind not in "biuf" or dtype.itemsize > 8:
        return {"type": "number"}
    if dtype.kind == "b":
        return {"type": "boolean"}
    if dtype.kind == "f":
        limit = float(numpy.finfo(dtype).max)
        bounds = {"minimum": -limit, "maximum": limit} if dtype.itemsize < 8 else {}
        return {"type": "number", "format": dtype.name, **bounds}
    limits = numpy.iinfo(dtype)
    return {"type": "integer", "format": dtype.name, "minimum": limits.min, "maximum": limits.max}


class SchemaBuilder:
    """Builds one schema, and gathers the definitions that it refers to."""

    def __init__(self, of_answer: bool = False) -> None:
        self._of_answer = of_answer
        self._definitions: dict[str, Schema] = {}
        self._open: list[Any] = []
        """The annotations that are being described, outermost first."""
        self._seen: set[type] = set()
        """The records that have been described."""
        self._names: dict[type, str] = {}
        """The name of each record that holds itself, or is used more than once."""

    def finish(self, schema: Schema) -> Schema:
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def describe(self, annotation: Any, namespace: dict[str, Any]) -> Schema:
        # A handler is served whatever its answers' annotation is, and pydantic may fail on a type.
        with suppress(Exception):
            metadata: list[Any] = []
            annotation = ann.resolve(annotation, namespace, metadata)
            if self._of_answer:
                return {} if _has_serializer(metadata) else self._describe(annotation, namespace)
            if checks := constraints_among(metadata):
                return self._from_pydantic(Annotated[(annotation, *checks)])
            return self._describe(annotation, namespace)
        return {}

    def _describe(self, annotation: Any, namespace: dict[str, Any]) -> Schema:
        if not self._of_answer and ann.is_subclass(annotation, "pydantic", "BaseModel"):
            return self._from_pydantic(annotation)
        is_record = ann.record_fields(annotation) is not None
        if annotation in self._open or (is_record and annotation in self._names):
            return self._refer_to(annotation) if is_record else {}
        self._open.append(annotation)
        try:
            schema = self._record(annotation) if is_record else self._other(annotation, namespace)
        finally:
            self._open.pop()
        if not is_record:
            return schema
        if annotation not in self._names and annotation not in self._seen:
            self._seen.add(annotation)
            return schema
        reference = self._refer_to(annotation)
        self._definitions[self._names[annotation]] = schema
        return reference

    def _refer_to(self, record: type) -> Schema:
        if record not in self._names:
            name = re.sub(r"\W", "_", record.__name__, flags=re.ASCII)
            self._names[record] = self._unused_prefix([name]) + name
            self._definitions[self._names[record]] = {}
        return {"$ref": DEFINITIONS + self._names[record]}

    def _unused_prefix(self, names: Iterable[str]) -> str:
        """Two classes may have the same name."""
        prefix = ""
        while any(prefix + name in self._definitions for name in names):
            prefix += "_"
        return prefix

    def _other(self, annotation: Any, namespace: dict[str, Any]) -> Schema:
        base, arguments = ann.base_of(annotation), typing.get_args(annotation)
        if ann.is_union(annotation):
            return any_of(self.describe(each, namespace) for each in arguments)
        if base is typing.Literal:
            return _choice(arguments)
        if base is tuple and arguments and arguments[-1] is not ...:
            members = [self.describe(each, namespace) for each in arguments]
            if all(each == members[0] for each in members):
                return array_schema(members[0], len(members))
            return {**array_schema({}, len(members)), "prefixItems": members}
        if base in (tuple, set, frozenset, Set) or ann.is_sequence(annotation):
            return array_schema(self.describe(ann.argument(annotation, 0), namespace))
        if ann.is_mapping(annotation):
            values = self.describe(ann.argument(annotation, 1), namespace)
            return {"type": "object", "additionalProperties": values or True}
        if ann.is_subclass(annotation, "enum", "Flag") and self._of_answer:
            return {"type": "integer"}  # Its members can be combined.
        if ann.is_subclass(annotation, "enum", "Enum"):
            return _choice([member.value for member in annotation])
        if ann.is_subclass(annotation, "numpy", "ndarray"):
            return self._array(ann.array_dtype(annotation))
        return _answer_scalar(base) if self._of_answer else _request_scalar(base)

    def _array(self, dtype: Any) -> Schema:
        if not self._of_answer:
            element = element_schema(dtype)
        elif dtype is None or dtype.kind not in "biuf":
            return {}
        else:
            element = _answer_scalar(dtype.type)
        name = f"ndarray.{'any' if dtype is None else dtype.name}"
        reference = {"$ref": DEFINITIONS + name}
        self._definitions[name] = {
            "description": "An array with any number of dimensions, whose rows are equally long",
            "anyOf": [array_schema(reference), element],
        }
        return reference

    def _record(self, cls: Any) -> Schema:
        if ann.is_subclass(cls, "pydantic", "BaseModel"):
            return self._dumped_model(cls)
        namespace, fields = ann.namespace_of(cls), ann.record_fields(cls) or {}
        properties = {name: self.describe(each, namespace) for name, each in fields.items()}
        if not dataclasses.is_dataclass(cls):
            required = ann.required_keys(cls)
        elif self._of_answer:
            required = list(properties)
        else:
            required = ann.required_fields(cls)
            for each in dataclasses.fields(cls):
                if each.init and each.default is not dataclasses.MISSING:
                    default = default_keyword(each.default, each.type, namespace)
                    properties[each.name] = {**properties[each.name], **default}
        # A TypedDict's keys may be members of an enum, which the front end could not unpickle.
        return {"title": cls.__name__, **to_jsonable(object_schema(properties, required))}

    def _dumped_model(self, model: Any) -> Schema:
        """Describe `model_dump()`. pydantic's own schema is that of its JSON, which differs."""
        decorators, namespace = model.__pydantic_decorators__, ann.namespace_of(model)
        is_root = ann.is_subclass(model, "pydantic", "RootModel")
        if decorators.model_serializers or (is_root and decorators.field_serializers):
            return {}
        if decorators.field_serializers or model.model_config.get("serialize_by_alias"):
            return {"title": model.__name__, "type": "object"}
        properties, required = {}, []
        for name, field in model.model_fields.items():
            if not field.exclude:
                annotation = Any if _has_serializer(field.metadata) else field.annotation
                description = {"description": field.description} if field.description else {}
                properties[name] = {**self.describe(annotation, namespace), **description}
                required += [] if getattr(field, "exclude_if", None) else [name]
        if is_root:
            return properties["root"]
        return {"title": model.__name__, **object_schema(properties, required)}

    def _from_pydantic(self, annotation: Any) -> Schema:
        prefix = self._unused_prefix(_pydantic_schema(annotation, "").get("$defs", {}))
        schema = _pydantic_schema(annotation, prefix)
        for name, definition in schema.pop("$defs", {}).items():
            self._definitions[prefix + name] = definition
        return schema


def _pydantic_schema(annotation: Any, prefix: str) -> Schema:
    from pydantic import TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

        def bytes_schema(self, schema: Any) -> Schema:
            # Four digits hold one to three bytes, so the limits are rounded inwards.
            described = dict(BASE64)
            if least := schema.get("min_length"):
                described["minLength"] = (least + 4) // 3 * 4
            if (most := schema.get("max_length")) is not None:
                described["maxLength"] = most // 3 * 4
            return described

        def default_schema(self, schema: Any) -> Schema:
            described = super().default_schema(schema)
            if not as_json(described.get("default")):
                del described["default"]
            return described

        def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
            return {}

    template = DEFINITIONS + prefix + "{model}"
    schema = TypeAdapter(annotation).json_schema(ref_template=template, schema_generator=Generator)
    # A model may put anything in its schema, and the front end must be able to unpickle it.
    plain: Schema = json.loads(json.dumps(schema, allow_nan=False))
    return plain


def _has_serializer(metadata: Iterable[Any]) -> bool:
    """Tell whether a field's metadata may change what pydantic dumps. A constraint does not."""
    return any(hasattr(each, "__get_pydantic_core_schema__") for each in metadata)


def _choice(values: Iterable[Any]) -> Schema:
    shown = [as_json(each) for each in values]
    if not shown or not all(shown):
        return {}
    choices = [each for (each,) in shown]
    kinds = {JSON_TYPES[type(each)] for each in choices}
    return {"type": kinds.pop(), "enum": choices} if len(kinds) == 1 else {"enum": choices}


def _request_scalar(cls: Any) -> Schema:
    if cls is bytes:
        return {"anyOf": [BASE64, {**BYTES_ANSWER, "additionalProperties": False}]}
    return {"type": JSON_TYPES[cls]} if cls in JSON_TYPES else {}


def _answer_scalar(cls: Any) -> Schema:
    if cls in (float, decimal.Decimal):
        return {"type": ["number", "null"]}  # NaN and infinity are sent as null.
    if cls in JSON_TYPES:
        return {"type": JSON_TYPES[cls]}
    if cls in (bytes, bytearray):
        return BYTES_ANSWER
    if ann.is_subclass(cls, "PIL.Image", "Image") or _derives(cls, Response):
        return RESPONSE_ANSWER
    if ann.is_subclass(cls, "numpy", "generic") and cls in sys.modules["numpy"].sctypeDict.values():
        dtype = sys.modules["numpy"].dtype(cls)
        plain = {"b": bool, "i": int, "u": int, "f": float}.get(dtype.kind)
        return {**_answer_scalar(plain), "format": dtype.name} if plain else {}
    return {"type": "string"} if _derives(cls, _SENT_AS_TEXT) else {}


def _derives(cls: Any, parents: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, parents)
