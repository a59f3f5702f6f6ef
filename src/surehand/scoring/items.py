"""Making the handler's item from a row, as the JSON Schema of its items describes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

from surehand.core.engine.model_info import ModelInfo
from surehand.core.errors import InvalidInput, SetupError, quote
from surehand.core.schema.json_schema import Schema, alternatives
from surehand.core.schema.raw import LooseText
from surehand.scoring.columns import Column, column_of_texts, find_columns, list_titles
from surehand.scoring.delimited import DelimitedInput
from surehand.scoring.inputs import FolderInput, JsonLinesInput
from surehand.scoring.numbers import NumberFormat, is_number, looks_numeric
from surehand.scoring.rows import Input, Row, normalize_title

_SAMPLED_ROWS = 1000
_SAMPLED_BYTES = 4_000_000
_OBJECT_START = re.compile(r"\s*\{")
_NUMBERS = {"number", "integer"}
_TYPE_NAMES: dict[type, str] = {str: "string", bytes: "string", int: "number", float: "number"}
_TYPE_NAMES |= {list: "array", dict: "object", bool: "boolean"}


class ItemMaker:
    """One column is the item itself, and several are an object or a list, as the handler takes."""

    def __init__(
        self, source: Input, chosen: list[Column], info: ModelInfo, needs_names: bool = False
    ) -> None:
        """`needs_names` says that the model knows its columns by name, whatever its example is."""
        self._source, self._handler = source, info.handler
        self._definitions = info.schema.item.get("$defs", {})
        self._forms = self._forms_of(info.schema.item)
        self._example = example_of(info)
        self._types = self._types_of(info.schema.item, self._example)
        self._takes_anything = not any("type" in each for each in self._forms)
        self._has_titles = not isinstance(source, DelimitedInput) or source.has_header
        # Unless a key was asked for, a JSON line that is not an object is an item as it stands.
        self._keeps_other_lines = not (chosen or source.is_table)
        self.columns = [self._with_known_key(each) for each in chosen or self._default_columns()]
        self._object = self._object_form(needs_names)
        self._is_list = len(self.columns) > 1
        self._readers: list[Callable[[Any], Any]] = [lambda cell: cell] * len(self.columns)
        if isinstance(source, DelimitedInput):
            self._plan_conversions(source)

    def item(self, row: Row) -> Any:
        """Raise a `RequestError` if the row gives no item."""
        if row.error:
            raise row.error
        if isinstance(self._source, FolderInput):
            return self._source.read(row)
        if not self.columns or (self._keeps_other_lines and type(row.value) is not dict):
            return row.value
        values = [read(self._cell(row, each)) for read, each in zip(self._readers, self.columns)]
        if self._object is not None and (self._is_list or not self._is_whole_object(values[0])):
            return {column.key: value for column, value in zip(self.columns, values)}
        return values if self._is_list else values[0]

    def _cell(self, row: Row, column: Column) -> Any:
        if self._source.is_table:
            return row.value[column.at]
        title = self._source.titles[column.at]
        if type(row.value) is not dict or title not in row.value:
            raise InvalidInput(f"the line has no key {quote(title)}")
        return row.value[title]

    def _is_whole_object(self, value: Any) -> bool:
        is_json = isinstance(value, LooseText) and _OBJECT_START.match(value)
        if not (is_json or isinstance(value, dict)):
            return False
        return not (self.columns[0].is_renamed or self.columns[0].key in self._known_keys())

    def _forms_of(self, schema: Any, kind: str | None = None) -> list[Schema]:
        """Return the members of a union. The object that wraps base64 is left out."""
        forms = alternatives(schema, self._definitions) if isinstance(schema, dict) else [{}]
        forms = [each for each in forms if each.get("required") != ["b64"]]
        return [each for each in forms if kind in (None, each.get("type"))]

    def _types_of(self, schema: Any, example: Any) -> set[str]:
        """Return the JSON types that a schema names, or else the type of an example."""
        types = {each.get("type") for each in self._forms_of(schema)}
        named = {each for each in types if isinstance(each, str)}
        return named or {_TYPE_NAMES[kind] for kind in _TYPE_NAMES if type(example) is kind}

    def _of_kind(self, kind: str) -> list[Schema]:
        return [each for each in self._forms if each.get("type") == kind]

    def _default_columns(self) -> list[Column]:
        source, types = self._source, self._types
        if isinstance(source, JsonLinesInput):
            needs = [set(each.get("required", ())) for each in self._of_kind("object")]
            is_whole = self._takes_anything or any(each <= {*source.keys} for each in needs)
            return [] if is_whole or "string" not in types else column_of_texts(source, source.keys)
        if not source.is_table:
            return []
        titles = [each for each in source.titles if each.strip()]
        is_sure = not (isinstance(source, DelimitedInput) and source.has_header)
        # pandas titles unnamed columns 0, 1, 2. Other numbers show that the first row is data.
        is_data = not is_sure and any(
            is_number(title) and title != str(at) for at, title in enumerate(titles)
        )
        if "string" in types and not self._example_is_a_row():
            columns = column_of_texts(source, titles)
            if columns or (is_sure and len(titles) == 1):
                return columns or find_columns(source, titles)
        elif not is_data and (types & {"array", "object"} or len(titles) == 1):
            return find_columns(source, titles)
        raise SetupError(
            f"Give --column to say what to score in {source.path}. {list_titles(source)}"
        )

    def _example_is_a_row(self) -> bool:
        """SklearnModel takes anything, so only its example says what its model takes."""
        is_open = any(not each.get("required") for each in self._of_kind("object"))
        return is_open and isinstance(self._example, (list, dict))

    def _known_keys(self) -> list[str]:
        keys = [each.get("properties", {}) for each in self._of_kind("object")]
        return [*itertools.chain(*keys, self._example if isinstance(self._example, dict) else ())]

    def _with_known_key(self, column: Column) -> Column:
        """Spell a key as the handler does."""
        known, title = self._known_keys(), normalize_title(column.key)
        alike = [key for key in known if normalize_title(key) == title]
        return column._replace(key=alike[0]) if alike and column.key not in known else column

    def _object_form(self, needs_names: bool) -> Schema | None:
        """Return the schema of the object that the columns make, or None if they make none."""
        keys, objects = {each.key for each in self.columns}, self._of_kind("object")
        fitting = [each for each in objects if {*each.get("required", ())} <= keys]
        form = next(iter(fitting or objects), {})
        is_exact = any(keys <= {*each.get("properties", ())} for each in fitting)
        if needs_names or any(each.is_renamed for each in self.columns):
            return form
        if len(keys) <= 1:
            is_needed = self._types <= {"object", "null"} or (
                is_exact and "string" not in self._types
            )
            return form if self._types and is_needed else None
        if not (self._takes_anything or self._types & {"array", "object"}):
            raise SetupError(f"{self._handler} takes one value as an item. Give one --column.")
        if is_exact or not (self._takes_anything or "array" in self._types):
            return form
        is_open = self._takes_anything or any("required" not in each for each in objects)
        return form if is_open and self._has_titles and type(self._example) is not list else None

    def _plan_conversions(self, source: DelimitedInput) -> None:
        """Every cell is text. It becomes a number if the handler's types or its column say so."""
        sample: list[list[str]] = []
        size = 0
        for row in itertools.islice(source.rows(), _SAMPLED_ROWS):
            if (size := size + row.size) > _SAMPLED_BYTES and sample:
                break
            if not row.error:
                sample.append(row.value)
        by_column = [[cells[column.at] for cells in sample] for column in self.columns]
        if len(by_column) == 1 and self._object is None and looks_numeric(by_column[0]):
            is_row = self._example_is_a_row() or not self._types & {"string", *_NUMBERS}
            self._is_list = is_row and "array" in self._types
        for at, (column, cells) in enumerate(zip(self.columns, by_column)):
            types = self._types_in_place_of(at, column.key)
            if "string" in types:
                self._readers[at] = LooseText
            elif types & _NUMBERS or (not types and looks_numeric(cells)):
                may_be_other = bool(types - {*_NUMBERS, "null"})
                self._readers[at] = NumberFormat.of(cells, column.key, may_be_other).read
            else:
                self._readers[at] = _or_null if "null" in types else LooseText

    def _types_in_place_of(self, position: int, key: str) -> set[str]:
        example = self._example
        if self._object is not None:
            other = self._object.get("additionalProperties", {})
            schema = self._object.get("properties", {}).get(key, other)
            return self._types_of(schema, example.get(key) if type(example) is dict else None)
        if not self._is_list:
            return self._types
        array = next(iter(self._of_kind("array")), {})
        schema = [*array.get("prefixItems", ())[position:], array.get("items", {})][0]
        examples = example[position:] if type(example) is list else []
        return self._types_of(schema, examples[0] if examples else None)


def example_of(info: ModelInfo) -> Any:
    """Return an item that the handler takes, or None. A made-up one is at least of a right type."""
    example: Any = info.sample[0] if info.sample else None
    return example.tolist() if hasattr(example, "tolist") else example


def _or_null(cell: str) -> LooseText | None:
    return LooseText(cell) if cell.strip() else None
