"""Learns a model's columns, checks an item against them, and builds the table for a chunk."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surehand.core.errors import InvalidInput, SetupError, counted, quote, shorten, suggest
from surehand.core.logs import logger
from surehand.models.base import require
from surehand.models.estimators.loading import library_of

Row = list[Any]

_MAX_EXACT_INTEGER = 2**53


@dataclass
class Columns:
    """The columns of a scikit-learn model, whose values may be text."""

    width: int | None
    names: list[str] | None
    keeps_integers: bool = False
    """Whether 1 and 1.0 must stay apart, because unknown code may treat them differently."""
    dtype: Any = np.float64
    samples: dict[str, Any] = field(default_factory=dict)
    """A value that a column had in training, for each column that an encoder or imputer names."""
    none_columns: set[str] = field(default_factory=set)
    """The columns whose missing values were None in training, and not NaN."""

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
        return [self.samples.get(name, 1.0) for name in self.names or [""] * (self.width or 1)]

    def kinds(self, row: Row) -> Hashable:
        """Rows of equal kinds make a table with the dtypes that each would have alone."""
        return tuple(map(type, row))

    def table(self, rows: list[Row], missing_as_text: bool = False) -> Any:
        is_numeric = all(type(value) is float for value in rows[0]) and not missing_as_text
        values = np.array(rows, self.dtype if is_numeric else object)
        if not self.names:
            return values
        pandas = require("pandas", "sklearn")
        table = pandas.DataFrame(values, columns=self.names, dtype=values.dtype)
        if is_numeric:
            return table
        dtypes = {
            name: type(value)
            for name, value in zip(self.names, rows[0])
            if _has_dtype(value) and not (missing_as_text and value != value)
        }
        return table.astype(dtypes)

    def _in_order(self, record: Mapping[str, Any]) -> Row:
        if not self.names:
            raise InvalidInput("the model was trained without column names, so send a list")
        known = set(self.names)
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
        if value is None:
            return None if name in self.none_columns else math.nan
        if not isinstance(value, (str, int, float)):
            raise InvalidInput(f"{self._title(index)} must be a number, a text or null")
        # An encoder may ignore a category that it does not know, and "3" is not 3.
        takes_text = isinstance(self.samples.get(name, value), str)
        if takes_text != isinstance(value, str) and value == value and not self.keeps_integers:
            if takes_text:
                raise InvalidInput(f"{self._title(index)} takes text, not {quote(value)}")
            return self._number(index, value)
        is_small = type(value) is int and abs(value) <= _MAX_EXACT_INTEGER
        return float(value) if is_small and not self.keeps_integers else value

    def _number(self, index: int, value: Any) -> float:
        try:
            return float(value)
        except (ValueError, OverflowError):
            raise InvalidInput(f"{self._title(index)} takes a number, not {quote(value)}") from None

    def _title(self, index: int) -> str:
        return f"the column {quote(self.names[index]) if self.names else index}"


def _has_dtype(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)


@dataclass
class BoosterColumns(Columns):
    """The columns of an XGBoost or LightGBM model, which take numbers and categories' codes.

    The codes are looked up here. pandas would number the categories that a chunk happens to hold.
    """

    codes: dict[int, dict[Any, int]] = field(default_factory=dict)
    is_lightgbm: bool = False

    def example(self) -> Row:
        return [next(iter(self.codes.get(index, [1.0])), None) for index in range(self.width or 0)]

    def table(self, rows: list[Row], missing_as_text: bool = False) -> Any:
        return np.array(rows, np.float64)

    def _in_order(self, record: Mapping[str, Any]) -> Row:
        if not self.is_lightgbm:
            return super()._in_order(record)
        renamed = {name.replace(" ", "_"): value for name, value in record.items()}  # As it does.
        return super()._in_order(renamed if len(renamed) == len(record) else record)

    def _value(self, index: int, value: Any) -> Any:
        value, codes = super()._value(index, value), self.codes.get(index)
        if codes is None or value != value:
            return self._number(index, value)
        if value not in codes and not isinstance(next(iter(codes), ""), str):
            value = self._number(index, value)
        if value in codes:
            return float(codes[value])
        # LightGBM takes a new category as missing, but a number among texts is surely a mistake.
        if self.is_lightgbm and isinstance(value, str) == isinstance(next(iter(codes), ""), str):
            return math.nan
        hint = shorten(suggest(str(value), map(str, codes)), 500)
        raise InvalidInput(f"{self._title(index)} has no category {quote(value)}. {hint}")


def columns_of(
    model: Any, parts: Sequence[Any], has_own_code: bool, categorical: Sequence[Any] | None
) -> Columns:
    if library_of(model) == "xgboost":
        return _xgboost_columns(model.get_booster() if hasattr(model, "fit") else model)
    if library_of(model) == "lightgbm":
        return _lightgbm_columns(getattr(model, "booster_", model), categorical)
    names = _names_of(model)
    width = len(names) or getattr(model, "n_features_in_", None)
    columns = Columns(width, names or None, keeps_integers=has_own_code)
    for part in parts:
        # KMeans takes only the type of float that it was trained on.
        if getattr(getattr(part, "cluster_centers_", None), "dtype", None) == np.float32:
            columns.dtype = np.float32
        if library_of(part) == "sklearn":
            _learn_values(columns, part)
    return columns


def _names_of(model: Any) -> list[str]:
    names = getattr(model, "feature_names_in_", None)
    return [] if names is None else [str(name) for name in names]


def _learn_values(columns: Columns, part: Any) -> None:
    seen = vars(part).get("categories_") or [[each] for each in vars(part).get("statistics_", ())]
    for name, values in zip(_names_of(part), seen):
        known = np.asarray(values).tolist()
        present = [each for each in known if isinstance(each, (str, int, float)) and each == each]
        if name not in columns.samples and len({isinstance(each, str) for each in present}) == 1:
            columns.samples[name] = present[0]
            if any(each is None for each in known):
                columns.none_columns.add(name)
    for _, step, name in vars(part).get("transformers_", ()):
        if isinstance(name, str) and takes_text(step):
            columns.samples.setdefault(name, "Hello there!")


def takes_text(model: Any) -> bool:
    """Return whether the model starts with a text vectoriser."""
    if hasattr(model, "best_estimator_"):
        return takes_text(model.best_estimator_)
    steps = getattr(model, "steps", None) or getattr(model, "transformer_list", None)
    return takes_text(steps[0][1]) if steps else hasattr(model, "build_analyzer")


def _xgboost_columns(booster: Any) -> BoosterColumns:
    columns = BoosterColumns(booster.num_features(), booster.feature_names)
    categorical = [index for index, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not categorical:
        return columns
    # XGBoost's own function for this needs pyarrow. The first "cats" is near the start.
    text = booster.save_raw("json").decode().partition('"cats":')[2]
    saved = json.JSONDecoder().raw_decode(text)[0]["enc"] if text else []
    for index in categorical:
        if categories := _xgboost_categories(saved[index]) if saved else None:
            columns.codes[index] = {each: code for code, each in enumerate(categories)}
        else:
            logger.warning(
                "XGBoost did not save the categories of %s, so requests must send their codes.",
                columns._title(index),
            )
    return columns


def _xgboost_categories(saved: Mapping[str, Any]) -> list[Any] | None:
    if "offsets" not in saved:
        return list(saved["values"])
    if not all(0 <= each < 128 for each in saved["values"]):
        return None  # XGBoost counts characters as bytes, and so cuts off names that are not ASCII.
    text, offsets = bytes(saved["values"]).decode(), saved["offsets"]
    return [text[start:end] for start, end in zip(offsets, offsets[1:])]


def _lightgbm_columns(booster: Any, categorical: Sequence[Any] | None) -> BoosterColumns:
    names, categories = booster.feature_name(), booster.pandas_categorical or []
    is_named = names != [f"Column_{index}" for index in range(len(names))]
    if categorical is None:
        listed = booster.model_to_string(num_iteration=1).partition("[categorical_feature: ")[2]
        indices = [int(each) for each in listed.partition("]")[0].split(",") if each.isdigit()]
    else:
        wanted = {str(name).replace(" ", "_") for name in categorical}
        indices = [index for index, name in enumerate(names) if name in wanted]
    # LightGBM saves the categories in order, but not the columns that they belong to.
    if categories and len(indices) != len(categories):
        raise SetupError(
            f"The model was trained on {counted(len(categories), 'column')} of pandas categories, "
            "and does not say which. List their names as `categorical` in the handler: section "
            "of model-config.yaml."
        )
    codes = {
        index: {each: code for code, each in enumerate(values)}
        for index, values in zip(sorted(indices), categories)
    }
    return BoosterColumns(len(names), names if is_named else None, codes=codes, is_lightgbm=True)
