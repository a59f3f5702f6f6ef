"""Learns from a loaded model what its columns are, and whether its rows affect each other."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from surehand.core.errors import SetupError, counted
from surehand.core.logs import logger
from surehand.models.estimators.columns import Categories, Columns

METHODS = (
    *("predict", "transform", "predict_proba", "predict_log_proba"),
    *("decision_function", "score_samples"),
)
"""What a request may call. The default is the first that the model has."""
SAMPLE_TEXT = "Hello there!"

_KNOWN_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_DATA_LIBRARIES = ("builtins", "collections", "numpy", "pandas", "scipy")
# These solve for all the rows at once, so each row's result depends on the others.
_MIX_ROWS = ("NMF", "MiniBatchNMF")


def library_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def parts_of(model: Any) -> list[Any]:
    """List the model and every object inside it, other than data. Earlier steps come first."""
    seen: set[int] = set()

    def walk(value: Any) -> Iterator[Any]:
        if isinstance(value, (str, int, float, type)) or id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, dict):
            children = list(value.values())
        elif isinstance(value, (list, tuple)):
            children = list(value)
        elif library_of(value) in _DATA_LIBRARIES or not hasattr(value, "__dict__"):
            return
        else:
            yield value
            children = list(vars(value).values())
        for child in children:
            yield from walk(child)

    return list(walk(model))


def may_mix_rows(part: Any) -> bool:
    """Unknown code may compute over the whole table, as `X.fillna(X.mean())` does."""
    if library_of(part) not in _KNOWN_LIBRARIES:
        return any(hasattr(part, name) for name in METHODS)
    if type(part).__name__ == "FunctionTransformer":
        return part.func is not None and not isinstance(part.func, np.ufunc)
    return type(part).__name__ in _MIX_ROWS


def is_booster(part: Any, library: str) -> bool:
    """Return whether this is the library's Booster, and not its scikit-learn estimator."""
    return library_of(part) == library and type(part).__name__ == "Booster"


def columns_of(model: Any, parts: Sequence[Any], categorical: Sequence[Any] | None) -> Columns:
    if library_of(model) in ("xgboost", "lightgbm"):
        return next(_booster_columns(parts, categorical))
    names = _names_of(model)
    width = len(names) or getattr(model, "n_features_in_", None)
    columns = Columns(width, names or None, has_own_code=any(map(may_mix_rows, parts)))
    for part in parts:
        # KMeans takes only the type of float that it was trained on.
        if getattr(vars(part).get("cluster_centers_"), "dtype", None) == np.float32:
            columns.dtype = np.float32
        if library_of(part) == "sklearn":
            _learn_values(columns, part)
    if not columns.has_own_code:
        # No step of scikit-learn's makes pandas categories, so a booster's came with the input.
        for inner in _booster_columns(parts, categorical):
            _learn_categories(columns, inner)
    return columns


def _booster_columns(parts: Sequence[Any], categorical: Sequence[Any] | None) -> Iterator[Columns]:
    for part in parts:
        if is_booster(part, "xgboost"):
            yield _xgboost_columns(part)
        elif is_booster(part, "lightgbm"):
            yield _lightgbm_columns(part, categorical)


def _learn_categories(columns: Columns, inner: Columns) -> None:
    positions = {name.replace(" ", "_"): index for index, name in enumerate(columns.names or ())}
    for index, categories in inner.categories.items():
        name = inner.names[index].replace(" ", "_") if inner.names else ""
        while name and name not in positions:
            name = name.partition("__")[2]  # A ColumnTransformer puts its step's name first.
        if name:
            columns.categories[positions[name]] = categories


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
            # An earlier step may have turned the column into text.
            if None in known or (columns.has_own_code and "None" in known):
                columns.none_columns.add(name)
            if getattr(values, "dtype", None) == np.float32:
                columns.float32_columns.add(name)
    for _, step, name in vars(part).get("transformers_", ()):
        if isinstance(name, str) and takes_text(step):
            columns.samples.setdefault(name, SAMPLE_TEXT)


def takes_text(model: Any) -> bool:
    """Return whether the model starts with a text vectoriser."""
    if hasattr(model, "best_estimator_"):
        return takes_text(model.best_estimator_)
    steps = getattr(model, "steps", None) or getattr(model, "transformer_list", None)
    return takes_text(steps[0][1]) if steps else hasattr(model, "build_analyzer")


def _xgboost_columns(booster: Any) -> Columns:
    columns = Columns(booster.num_features(), booster.feature_names, "xgboost")
    categorical = [index for index, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not categorical:
        return columns
    # XGBoost's own function for this needs pyarrow. The first "cats" is near the start.
    text = booster.save_raw("json").decode().partition('"cats":')[2]
    saved = json.JSONDecoder().raw_decode(text)[0]["enc"] if text else []
    for index in categorical:
        if categories := _xgboost_categories(saved[index]) if saved else None:
            columns.categories[index] = _numbered(categories, takes_new=False)
        else:
            logger.warning(
                "XGBoost did not save the categories of %s, so requests must send their codes.",
                columns.title(index),
            )
    return columns


def _xgboost_categories(saved: Mapping[str, Any]) -> list[Any] | None:
    if "offsets" not in saved:
        return list(saved["values"])
    if not all(0 <= each < 128 for each in saved["values"]):
        return None  # XGBoost counts characters as bytes, and so cuts off names that are not ASCII.
    text, offsets = bytes(saved["values"]).decode(), saved["offsets"]
    return [text[start:end] for start, end in zip(offsets, offsets[1:])]


def _lightgbm_columns(booster: Any, categorical: Sequence[Any] | None) -> Columns:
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
    columns = Columns(len(names), names if is_named else None, "lightgbm")
    for index, values in zip(sorted(indices), categories):
        columns.categories[index] = _numbered(values, takes_new=True)
    return columns


def _numbered(values: Sequence[Any], takes_new: bool) -> Categories:
    return Categories({each: code for code, each in enumerate(values)}, takes_new)
