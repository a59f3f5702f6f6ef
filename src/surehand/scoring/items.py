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
from surehand.scoring.numbers import NumberFormat, has_decimal_commas, is_number, looks_numeric
from surehand.scoring.rows import Input, Row, normalize_title

_SAMPLED_ROWS = 1000
_SAMPLED_BYTES = 4_000_000
_PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0")
_OBJECT_START = re.compile(r"\s*\{")
_NUMBERS = {"number", "integer"}
_TYPE_NAMES: dict[type, str] = {str: "string", bytes: "string", int: "number", float: "number"}
_TYPE_NAMES |= {list: "array", dict: "object", bool: "boolean"}


class ItemMaker:
    """One column is the item itself, and several are an object or a list, as the handler takes."""

    def __init__(self, source: Input, chosen: list[Column], info: ModelInfo) -> None:
        self._source, self._handler = source, info.handler
        self._definitions = info.schema.item.get("$defs", {})
        self._forms = self._forms_of(info.schema.item)
        self._example = _example_of(info)
        self._types = self._types_of(info.schema.item, self._example)
        self._takes_anything = not any("type" in each for each in self._forms)
        takes = info.interface.items
        takes_only_text = takes.takes_text and not takes.takes_bytes and len(self._forms) == 1
        if isinstance(source, FolderInput) and takes_only_text:
            raise SetupError(
                f"{info.handler} takes text, and {source.path} holds images or sounds. "
                "Give --input a file of texts, or annotate the handler's item as bytes."
            )
        self._has_titles = not isinstance(source, DelimitedInput) or source.has_header
        # Unless a key was asked for, a JSON line that is not an object is an item as it stands.
        self._keeps_other_lines = not (chosen or source.is_table)
        self._known_keys = self._keys_by_spelling()
        self._names = self._names_of_places() if self._has_titles else []
        self.columns = [self._with_known_key(each) for each in chosen or self._default_columns()]
        self._object = self._object_form()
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
        return not (self.columns[0].is_renamed or self.columns[0].key in self._known_keys)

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
        titles = [
            each for each in source.titles if each.strip() and not _PANDAS_INDEX.fullmatch(each)
        ]
        if self._names:  # An id or a target may be there too.
            wanted = set(map(_spelling_of, self._names))
            titles = [each for each in titles if _spelling_of(each) in wanted] or titles
        is_sure = not (isinstance(source, DelimitedInput) and source.has_header)
        # pandas titles unnamed columns 0, 1, 2. Other numbers show that the first row is data.
        is_data = not is_sure and any(
            is_number(title) and title != str(at) for at, title in enumerate(titles)
        )
        if "string" in types:
            columns = column_of_texts(source, titles)
            if columns or (is_sure and len(titles) == 1):
                return columns or find_columns(source, titles)
        elif not is_data and (types & {"array", "object"} or len(titles) == 1):
            return find_columns(source, titles)
        raise SetupError(
            f"Give --column to say what to score in {source.path}. {list_titles(source)}"
        )

    def _names_of_places(self) -> list[str]:
        """Return the keys of an item that may also be a list of their values, as SklearnModel's."""
        for array, form in itertools.product(self._of_kind("array"), self._of_kind("object")):
            names = [each.get("title") for each in array.get("prefixItems", ())]
            if names == form.get("required"):
                return names
        return []

    def _keys_by_spelling(self) -> dict[str, str]:
        """Return the handler's keys, each under its loose spelling and under its own."""
        objects = [each.get("properties", {}) for each in self._of_kind("object")]
        keys = [*itertools.chain(*objects, self._example if type(self._example) is dict else ())]
        return {_spelling_of(key): key for key in keys} | {key: key for key in keys}

    def _with_known_key(self, column: Column) -> Column:
        """Spell a key as the handler does."""
        known, key = self._known_keys, column.key
        return column._replace(key=known.get(key) or known.get(_spelling_of(key), key))

    def _object_form(self) -> Schema | None:
        """Return the schema of the object that the columns make, or None if they make none."""
        keys, objects = {each.key for each in self.columns}, self._of_kind("object")
        fitting = [each for each in objects if {*each.get("required", ())} <= keys]
        form = next(iter(fitting or objects), {})
        is_exact = any(keys <= {*each.get("properties", ())} for each in fitting)
        is_named = bool(self._names and keys)
        missing = [name for name in self._names if name not in keys]
        if is_named and missing:
            raise SetupError(
                f"{self._handler} needs the column {quote(missing[0])}. Give each with --column, "
                f"as KEY=NAME if its title differs. {list_titles(self._source)}"
            )
        if is_named or any(each.is_renamed for each in self.columns):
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
            self._is_list = "array" in self._types and not self._types & {"string", *_NUMBERS}
        # Where a sheet has semicolons, one column's 1,5 shows that another's 1.234 is no decimal.
        numbers = list(itertools.chain(*filter(looks_numeric, by_column)))
        has_commas = source.delimiter == ";" and has_decimal_commas(numbers)
        for at, (column, cells) in enumerate(zip(self.columns, by_column)):
            types = self._types_in_place_of(at, column.key)
            if "string" in types:
                self._readers[at] = LooseText
            elif types & _NUMBERS or (not types and looks_numeric(cells)):
                refuses_text = types <= {*_NUMBERS, "null"} and looks_numeric(cells)
                commas = has_commas or has_decimal_commas(cells)
                self._readers[at] = NumberFormat(column.key, commas, refuses_text).read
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


def _example_of(info: ModelInfo) -> Any:
    """Return an item that the handler takes, or None. A made-up one is at least of a right type."""
    example: Any = info.sample[0] if info.sample else None
    return example.tolist() if hasattr(example, "tolist") else example


def _spelling_of(key: str) -> str:
    return normalize_title(key.replace("_", " "))


def _or_null(cell: str) -> LooseText | None:
    return LooseText(cell) if cell.strip() else None
