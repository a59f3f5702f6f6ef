"""All that a model publishes about itself. The worker works it out, and it holds only JSON."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from surehand.core.schema import tensor_metadata
from surehand.core.schema.answers import to_jsonable
from surehand.core.schema.json_schema import (
    Schema,
    SchemaBuilder,
    any_of,
    as_json,
    default_keyword,
    object_schema,
)
from surehand.core.schema.signature import Signature

_MAX_EXAMPLES = 5
_DECLARED_INPUTS = "_ModelSchema__inputs"
_DECLARED_ITEM = "_ModelSchema__item"


@dataclass(frozen=True)
class ModelSchema:
    """Each JSON Schema stands alone, with its own `$defs`."""

    description: str = ""
    item: Schema = field(default_factory=dict)
    parameters: Schema = field(default_factory=dict)
    answer: Schema = field(default_factory=dict)
    inputs: list[dict[str, Any]] = field(default_factory=list)
    """The v2 protocol's description of each input. `outputs` is alike."""
    outputs: list[dict[str, Any]] = field(default_factory=list)

    def json_schemas(self) -> dict[str, Any]:
        names = "description", "item", "parameters", "answer"
        return {name: getattr(self, name) for name in names}


def without_parameters(tensors: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep only the fields that the protocol's gRPC form has."""
    return [{key: each[key] for key in ("name", "datatype", "shape")} for each in tensors]


def declare_inputs(handler: Any, rows: Mapping[str, Schema]) -> None:
    """Give, during `load`, the schema of a row of each input that a model's file declares.

    They are published in place of the annotation of the ready-made handler's items.
    """
    vars(handler)[_DECLARED_INPUTS] = dict(rows)


def declare_item(handler: Any, item: Schema) -> None:
    """Give, during `load`, a narrower schema of an item than its annotation, to be published."""
    vars(handler)[_DECLARED_ITEM] = item


def model_schema_of(
    handler: Any, signature: Signature, examples: Sequence[Any], answers: Sequence[Any] = ()
) -> ModelSchema:
    """`answers` are those to the examples. They decide the v2 outputs, and are not published."""
    builder = SchemaBuilder()
    item = builder.finish(builder.describe(*signature.item_annotation))
    builder = SchemaBuilder(of_answer=True)
    answer = builder.finish(builder.describe(*signature.answer_annotation))
    inputs: list[dict[str, Any]] = []
    outputs: list[dict[str, Any]] = []
    # An example may be any object, and a pydantic model may write any schema for itself.
    with suppress(Exception):
        outputs = tensor_metadata.outputs_of(answer, answers, signature.interface.outputs)
    with suppress(Exception):
        inputs = tensor_metadata.inputs_of(item, to_jsonable(examples[0]) if examples else None)
    declared = getattr(handler, "__dict__", {})
    item = declared.get(_DECLARED_ITEM, item)
    if rows := declared.get(_DECLARED_INPUTS):
        by_name = {**object_schema(rows, rows), "additionalProperties": False}
        item = any_of([*rows.values(), by_name]) if len(rows) == 1 else by_name
        inputs = tensor_metadata.named_inputs(rows)
    if shown := _examples(examples, signature):
        item = {**item, "examples": shown}
    description = _description(type(handler))
    return ModelSchema(description, item, _parameters(signature), answer, inputs, outputs)


def _description(cls: type) -> str:
    text = cls.__doc__ if isinstance(cls.__doc__, str) else ""
    # A dataclass with no docstring gets its signature as one, and a default may be a secret.
    is_generated = is_dataclass(cls) and text.startswith(f"{cls.__name__}(")
    return "" if is_generated else inspect.cleandoc(text)


def _examples(examples: Sequence[Any], signature: Signature) -> list[Any]:
    """Return the first few that are short, and that the handler also accepts as JSON."""
    shown = []
    for example in examples[:_MAX_EXAMPLES]:
        for item in as_json(example):
            with suppress(Exception):
                signature.validate_item(item)
                shown.append(item)
    return shown


def _parameters(signature: Signature) -> Schema:
    builder, properties = SchemaBuilder(), {}
    for name, declarations in signature.parameter_declarations().items():
        schemas: list[Schema] = []
        defaults: list[Schema] = []
        for annotation, namespace, default in declarations:
            schema = builder.describe(annotation, namespace)
            if default is None:  # Such a parameter takes null, whatever its annotation is.
                schema = any_of([schema, {"type": "null"}])
                defaults.append({"default": None})
            else:
                defaults.append(default_keyword(default, annotation, namespace))
            schemas += [] if schema in schemas else [schema]
        # Each hook that takes the parameter checks it, and has a default of its own.
        properties[name] = schemas[0] if len(schemas) == 1 else {"allOf": schemas}
        if all(each == defaults[0] for each in defaults):
            properties[name] = {**properties[name], **defaults[0]}
    schema = object_schema(properties, signature.required)
    reserved = signature.reserved_names
    schema["additionalProperties"] = reserved is not None
    if reserved:
        schema["propertyNames"] = {"not": {"enum": sorted(reserved)}}
    return builder.finish(schema)
