"""Checks an item against a model's columns, and builds the table for a chunk."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surehand.core.errors import InvalidInput, counted, quote, shorten, suggest
from surehand.core.schema.json_schema import Schema, any_of, array_schema, object_schema
from surehand.models.base import require

Row = list[Any]

_MAX_EXACT_INTEGER = 2**53


@dataclass(frozen=True)
class Categories:
    """The pandas categories that a booster's column had in training.

    Their codes are looked up here, because pandas would number those that a chunk happens to hold.
    """

    codes: dict[Any, int]
    takes_new: bool
    """Whether a new category counts as missing, as it does in LightGBM."""


@dataclass
class Columns:
    width: int | None
    names: list[str] | None
    booster: str | None = None
    """The library, if the model is a bare "xgboost" or "lightgbm" one, which takes only numbers."""
    has_own_code: bool = False
    """Whether unknown code reads the values. It gets them as they were sent."""
    dtype: Any = np.float64
    samples: dict[str, Any] = field(default_factory=dict)
    """A value that a column had in training, for each column that an encoder or imputer names."""
    none_columns: set[str] = field(default_factory=set)
    """The columns whose missing values were None in training, and not NaN."""
    float32_columns: set[str] = field(default_factory=set)
    """The columns that an encoder saw as float32, whose 0.7 is not the 0.7 of a request."""
    categories: dict[int, Categories] = field(default_factory=dict)

    def check(self, item: Any) -> Row:
        row = self._in_order(item) if isinstance(item, Mapping) else item
        row = row if isinstance(row, list) else [row]
        if self.width is not None and len(row) != self.width:
            hint = (
                "" if isinstance(item, list) else ". A list is many items: one row is [[1, 2, 3]]"
            )
            raise InvalidInput(
                f"the model takes {counted(self.width, 'value')} in a row, and this has {len(row)}"
                + hint
            )
        return [self._value(index, value) for index, value in enumerate(row)]

    def example(self) -> Row:
        row = [self.samples.get(name, 1.0) for name in self.names or [""] * (self.width or 1)]
        for index, each in self.categories.items():
            row[index] = next(iter(each.codes), None)
        return row

    def json_schema(self) -> Schema:
        """Describe a row. If the columns have names, each place in a list has one as its title."""
        row = array_schema({}, self.width)
        if not self.names:
            return row
        values = {name: self._value_schema(index, name) for index, name in enumerate(self.names)}
        row["prefixItems"] = [{**each, "title": name} for name, each in values.items()]
        return any_of([{**object_schema(values, values), "additionalProperties": False}, row])

    def _value_schema(self, index: int, name: str) -> Schema:
        sample = self.samples.get(name, 0 if self.booster else None)
        if index in self.categories:
            sample = next(iter(self.categories[index].codes), None)
        if sample is None or isinstance(sample, bool):
            return {}
        kind = "string" if isinstance(sample, str) else "number"
        return any_of([{"type": kind}, {"type": "null"}])

    def kinds(self, row: Row) -> Hashable:
        """Rows of equal kinds make a table with the dtypes that each would have alone."""
        return tuple(map(type, row))

    def table(self, rows: list[Row], missing_as_text: bool = False) -> Any:
        is_numeric = all(type(value) is float for value in rows[0]) and not missing_as_text
        has_text = missing_as_text or any(isinstance(value, str) for value in rows[0])
        # A DataFrame keeps each column's type. An array of numbers has one type for all.
        dtype = self.dtype if is_numeric else object if has_text or self.names else None
        values = np.array(rows, dtype)
        if self.booster or not self.names:
            return values
        pandas = require("pandas", "sklearn")
        table = pandas.DataFrame(values, columns=self.names, dtype=values.dtype)
        if not is_numeric:
            first = zip(self.names, rows[0])
            typed = {name: type(each) for name, each in first if _has_dtype(each, missing_as_text)}
            table = table.astype(typed)
        for index, each in self.categories.items():
            codes = np.nan_to_num(values[:, index].astype(float), nan=-1).astype(int)
            table[self.names[index]] = pandas.Categorical.from_codes(codes, list(each.codes))
        return table

    def _in_order(self, record: Mapping[str, Any]) -> Row:
        if not self.names:
            raise InvalidInput("the model was trained without column names, so send a list")
        known = set(self.names)
        # LightGBM saves a name's spaces as underscores.
        renamed = {
            name if name in known else name.replace(" ", "_"): value
            for name, value in record.items()
        }
        record = renamed if len(renamed) == len(record) else record
        for name in record:
            if name not in known:
                hint = shorten(suggest(name, self.names), 500)
                raise InvalidInput(f"unknown column {quote(name)}. {hint}")
        for name in self.names:
            if name not in record:
                raise InvalidInput(f"the column {quote(name)} is missing")
        values = (record[name] for name in self.names)
        # On v2, a column often has the shape [rows, 1].
        return [each[0] if isinstance(each, list) and len(each) == 1 else each for each in values]

    def _value(self, index: int, value: Any) -> Any:
        name = self.names[index] if self.names else ""
        if not isinstance(value, (str, int, float, type(None))):
            raise InvalidInput(f"{self.title(index)} must be a number, a text or null")
        if value is None or value != value:
            return None if name in self.none_columns and index not in self.categories else math.nan
        if index in self.categories:
            return self._code(index, value)
        if self.booster:
            return self._number(index, value)
        if self.has_own_code:
            return value
        # An encoder may ignore a category that it does not know, and "3" is not 3.
        if name in self.samples:
            value = self._like(self.samples[name], index, value)
        if name in self.float32_columns:
            return float(np.float32(value))
        return float(value) if type(value) is int and abs(value) <= _MAX_EXACT_INTEGER else value

    def _code(self, index: int, value: Any) -> float:
        codes = self.categories[index].codes
        if value not in codes:
            value = self._like(next(iter(codes), value), index, value)
        if value not in codes and not self.categories[index].takes_new:
            hint = shorten(suggest(str(value), map(str, codes)), 500)
            raise InvalidInput(f"{self.title(index)} has no category {quote(value)}. {hint}")
        return float(codes.get(value, math.nan))

    def _like(self, sample: Any, index: int, value: Any) -> Any:
        """Return the value as a text or as a number, whichever the sample is."""
        if isinstance(sample, str) and not isinstance(value, str):
            raise InvalidInput(f"{self.title(index)} takes text, not the number {quote(value)}")
        is_alike = isinstance(sample, str) == isinstance(value, str)
        return value if is_alike else self._number(index, value)

    def _number(self, index: int, value: Any) -> float:
        try:
            return float(value)
        except (ValueError, OverflowError):
            raise InvalidInput(f"{self.title(index)} takes a number, not {quote(value)}") from None

    def title(self, index: int) -> str:
        return f"the column {quote(self.names[index]) if self.names else index}"


def _has_dtype(value: Any, missing_as_text: bool) -> bool:
    if isinstance(value, float):
        return not (missing_as_text and math.isnan(value))
    return isinstance(value, int) and abs(value) < 2**63
