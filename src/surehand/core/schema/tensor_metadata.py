"""The inputs and outputs in a model's v2 metadata, from its JSON Schemas and its examples.

The outputs follow what `outputs_of` in `core/protocol/v2.py` makes of the answers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from surehand.core.response import Response
from surehand.core.schema.json_schema import (
    BYTES_ANSWER,
    JSON_TYPES,
    RESPONSE_ANSWER,
    Schema,
    alternatives,
    any_of,
)
from surehand.core.schema.raw import SCALAR_TYPES, STRUCT_CODES, datatype_of
from surehand.core.schema.signature import ANY_OUTPUT, SOLE_OUTPUT

SOLE_INPUT = "input"
_MAX_KEYS = 1000  # An example with more keys has data in them, such as words, and not names.
_DATATYPES = {"string": "BYTES", "boolean": "BOOL", "integer": "INT64", "number": "FP64"}
_JSON_TYPES = {**JSON_TYPES, bytes: "string", Response: "string"}
_FILES = (BYTES_ANSWER, RESPONSE_ANSWER)


class _Row(NamedTuple):
    """One item's part of a tensor. None stands for what is not known."""

    datatype: str | None = None
    shape: tuple[int, ...] | None = None

    def completed_by(self, other: _Row) -> _Row:
        shape = other.shape if self.shape is None else self.shape
        return _JSON if other == _JSON and None in self else _Row(self[0] or other[0], shape)

    def metadata(self, name: str) -> dict[str, Any]:
        described = {"name": name, "datatype": self.datatype, "shape": [-1, *(self.shape or ())]}
        as_json = {"datatype": "BYTES", "parameters": {"content_type": "application/json"}}
        return {**described, **as_json} if self == _JSON else described


_JSON = _Row("JSON", ())
"""A value that is no tensor travels as JSON text, in one BYTES element."""


def _list_of(rows: set[_Row], length: int) -> _Row:
    if rows == {_Row("INT64", ()), _Row("FP64", ())}:
        rows = {_Row("FP64", ())}
    if len(rows) > 1 or _JSON in rows:
        return _JSON
    datatype, shape = rows.pop() if rows else _Row()
    return _Row(datatype, None if shape is None else (length, *shape))


def _row_of_value(value: Any) -> _Row:
    if hasattr(value, "dtype"):
        return _Row(datatype_of(value.dtype), value.shape)
    if type(value) is list:
        by_type = dict(zip(map(type, value), value))
        # Scalars of one type all have the same row, so one stands for millions.
        elements = by_type.values() if by_type.keys() <= SCALAR_TYPES else value
        return _list_of(set(map(_row_of_value, elements)), len(value))
    datatype = _DATATYPES.get(_JSON_TYPES.get(type(value), ""))
    return _Row(datatype, ()) if datatype else _Row() if value is None else _JSON


def _type_of(schema: Schema) -> Any:
    kind = schema.get("type")
    return kind[0] if isinstance(kind, list) else kind


class _SchemaReader:
    def __init__(self, root: Schema, of_answer: bool) -> None:
        self._definitions = root.get("$defs", {})
        self._of_answer = of_answer

    def member(self, schema: Schema, example: Any = None) -> Schema:
        """Choose from a union. Any member will do for a request, but an answer may be either."""
        if schema.get("$ref", "").startswith("#/$defs/ndarray."):
            return schema
        members: list[Schema] = schema.get("anyOf") or schema.get("oneOf", [])
        if not members:
            found = alternatives(schema, self._definitions)
            return found[0] if len(found) == 1 else self.member({"anyOf": found}, example)
        if self._of_answer:
            is_number = all(_type_of(each) in ("integer", "number") for each in members)
            return {"type": "number"} if is_number else {}
        members = [self.member(each, example) for each in members if each.get("type") != "null"]
        if example is None:
            return members[0] if members else {}
        kind = _JSON_TYPES.get(type(example), "array")
        return next((each for each in members if _type_of(each) in (kind, None)), members[0])

    def row(self, schema: Schema, example: Any = None, guesses: bool = False) -> _Row:
        """With `guesses`, fill in what the schema leaves open with something that it accepts."""
        schema = self.member(schema, example)
        kind = _type_of(schema)
        if "$ref" in schema:
            element = alternatives(schema, self._definitions)[-1]
            is_open = element == {"type": "number"} and not guesses
            return _Row(None if is_open else self.row(element).datatype, (-1,) if guesses else None)
        if kind == "array":
            members = schema.get("prefixItems") or [schema.get("items", {})]
            first = example[0] if type(example) is list and example else None
            least = schema.get("minItems", 0)
            length = least if least == schema.get("maxItems") else -1
            if (guesses and {} in members) or self._holds_files(members[0]):
                return _JSON
            return _list_of({self.row(each, first, guesses) for each in members}, length)
        if kind in _DATATYPES:
            named = str(schema.get("format")).upper().replace("FLOAT", "FP")
            return _Row(named if named in STRUCT_CODES else _DATATYPES[kind], ())
        if schema in _FILES or (guesses and not kind):
            return _Row("BYTES", ())
        return _JSON if kind == "object" else _Row()

    def _holds_files(self, elements: Schema) -> bool:
        """pydantic would take the base64 in a tensor's row for the file itself."""
        return not self._of_answer and "contentEncoding" in self.member(elements)

    def input_row(self, schema: Schema, example: Any) -> _Row:
        row = self.row(schema, example).completed_by(_row_of_value(example))
        return row.completed_by(self.row(schema, example, guesses=True))


def named_inputs(rows: Mapping[str, Schema]) -> list[dict[str, Any]]:
    reader = _SchemaReader({}, of_answer=False)
    return [reader.input_row(schema, None).metadata(name) for name, schema in rows.items()]


def inputs_of(item: Schema, example: Any) -> list[dict[str, Any]]:
    """Return inputs that make such an item. `example` is plain, or None if there is none."""
    reader = _SchemaReader(item, of_answer=False)
    member = reader.member(item, example)
    keys = example if type(example) is dict and len(example) <= _MAX_KEYS else {}
    fields = member.get("properties") or dict.fromkeys(keys, member.get("additionalProperties"))
    rows = {
        name: reader.input_row(each if isinstance(each, dict) else {}, keys.get(name))
        for name, each in fields.items()
    }
    # The row of a sole input is the item itself, so only several inputs make an object.
    if len(rows) > 1 and all(row != _JSON and None not in row for row in rows.values()):
        return [row.metadata(name) for name, row in rows.items()]
    row = reader.input_row(item, example)
    if row != _JSON and None not in row:
        return [row.metadata(SOLE_INPUT)]
    if not member:
        return []  # Nothing would parse the JSON for a handler with no annotation.
    takes_text = "string" in map(_type_of, alternatives(item, item.get("$defs", {})))
    return [(_Row("BYTES", ()) if takes_text else _JSON).metadata(SOLE_INPUT)]


def outputs_of(
    answer: Schema, examples: Sequence[Any], declared: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Return the outputs that are known. `examples` are the answers to the handler's examples."""
    reader = _SchemaReader(answer, of_answer=True)
    member = reader.member(answer)
    if ANY_OUTPUT in declared:
        return []  # The keys of a `dict[str, float]` may differ from one answer to the next.
    fields = {name: _without_null(each) for name, each in member.get("properties", {}).items()}
    columns: dict[str, tuple[Schema, Sequence[Any]]]
    if examples and all(type(each) is dict and each for each in examples):
        if len(examples[0]) > _MAX_KEYS:
            return []
        columns = {
            name: (fields.get(name, {}), [each[name] for each in examples])
            for name in examples[0]
            if all(name in each for each in examples)
        }
    elif member.get("type") == "object" and member not in _FILES:
        columns = {name: (fields[name], []) for name in member.get("required", ())}
    else:
        columns = {SOLE_OUTPUT: (answer, examples)}
    outputs = []
    for name, (schema, values) in columns.items():
        seen = {_Row(each.datatype, _any_sizes(each.shape)) for each in map(_row_of_value, values)}
        row = seen.pop() if len(seen) == 1 else _Row()
        if row != _JSON:
            row = _Row(declared.get(name, row.datatype), row.shape).completed_by(reader.row(schema))
        if row.datatype:  # An array of unknown rank is most often a vector.
            outputs.append(row.completed_by(_Row(None, (-1,))).metadata(name))
    return outputs


def _without_null(schema: Schema) -> Schema:
    """A field that may be null is still an output, and is listed with its other type."""
    return any_of(each for each in schema.get("anyOf", [schema]) if each != {"type": "null"})


def _any_sizes(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return shape and (-1,) * len(shape)
