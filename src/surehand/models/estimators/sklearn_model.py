"""The handler for scikit-learn, XGBoost and LightGBM models."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from surehand.core.acceleration.plan import current_plan
from surehand.core.errors import InvalidInput, SetupError, quote, shorten, suggest, summarize
from surehand.core.logs import logger
from surehand.core.schema.model_schema import declare_item
from surehand.models.arrays import choose_file, split_rows, worker_threads
from surehand.models.base import ReadyMade, in_groups, require
from surehand.models.estimators.inspection import (
    METHODS,
    SAMPLE_TEXT,
    columns_of,
    is_booster,
    library_of,
    may_mix_rows,
    parts_of,
    takes_text,
)
from surehand.models.estimators.loading import load_model
from surehand.models.model_files import loadable_files, sklearn_files

_WEIGHT_SUFFIXES = (".bin", ".cbm", ".ckpt", ".h5", ".pb", ".pt", ".pth", ".safetensors")
_INPUT_ERRORS = (ValueError, TypeError, LookupError, OverflowError, AttributeError)


class SklearnModel(ReadyMade):
    """An item is a row of values, a dict of them by column name, or a text for a text pipeline.

    An answer is that item's row of what `predict` returns, or of the parameter `method`.
    """

    max_batch_size = 1024
    _option_types: ClassVar[dict[str, type]] = {
        "categorical": list,
        "file": str,
        "independent_rows": bool,
        "method": str,
    }

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        if device != "cpu" and current_plan().settings.device != "auto":
            raise SetupError(f"device is {device}, but SklearnModel runs only on the CPU.")
        self.device = "cpu"
        path = _choose_file(model_dir, self.options.get("file"))
        self.model = model = load_model(path)
        parts = parts_of(model)
        unknown = next(filter(may_mix_rows, parts), None)
        self._methods = [name for name in METHODS if callable(getattr(model, name, None))]
        self._check_model(path, parts, is_known=unknown is None)
        self._runs_alone = not self.options.get("independent_rows", unknown is None)
        if self._runs_alone and unknown is not None:
            logger.info(
                "Running %s on one item at a time: its %s may mix the rows of different items.",
                *(path.name, type(unknown).__name__),
            )
        self._columns = columns_of(model, parts, self.options.get("categorical"))
        self._takes_text = takes_text(model)
        for part in parts:
            _limit_threads(part)
        # LightGBM warns of an array in place of a DataFrame, but the columns were checked.
        warnings.filterwarnings("ignore", "X does not have valid feature names, but LGBM")
        if self._overrides("preprocess"):
            return model
        if self._takes_text:
            declare_item(self, {"type": "string"})
        elif self._columns.width is not None:
            declare_item(self, self._columns.json_schema())
        if not self.examples:
            self.examples = self._find_examples()
        return model

    def _check_model(self, path: Path, parts: Sequence[Any], is_known: bool) -> None:
        held = f"{path.name} holds a {type(self.model).__name__}"
        if not self._methods or isinstance(self.model, type) or library_of(self.model) == "pandas":
            raise SetupError(
                f"{held}, which is not a model with a predict or transform method. "
                "Save the model by itself, or write a handler (surehand new NAME)."
            )
        # The check goes by scikit-learn's conventions, which other code may not follow.
        if is_known and hasattr(self.model, "fit"):
            try:
                require("sklearn.utils.validation", "sklearn").check_is_fitted(self.model)
            except ValueError:
                raise SetupError(f"{held} that is not fitted. Call fit, then save it.") from None
        if any(takes_text(part) and getattr(part, "input", 0) == "filename" for part in parts):
            raise SetupError(
                f'{held} that opens each text as a path. Set input="content" on its vectoriser, '
                "and save it again."
            )
        weights = (each for each in path.parent.iterdir() if each.suffix in _WEIGHT_SUFFIXES)
        others = [each.name for each in (*loadable_files(path.parent), *weights) if each != path]
        if others and "predict" not in self._methods and "file" not in self.options:
            raise SetupError(
                f"{held}, which may only prepare the input for {others[0]}. Write a handler "
                "that runs both (surehand new NAME). To serve it alone, name it as `file` in the "
                "handler: section of model-config.yaml."
            )
        method = self.options.get("method", self._methods[0])
        if method not in self._methods:
            hint = suggest(method, self._methods)
            raise SetupError(f"handler: the model has no method {quote(method)}. {hint}")

    def _find_examples(self) -> list[Any]:
        """Return an item that the model accepts, if one can be made up."""
        is_row = self._columns.width is not None
        item = self._columns.example() if is_row else SAMPLE_TEXT
        try:
            SklearnModel.predict(self, [self.preprocess(item)])
        except Exception as error:
            if _is_models_fault(error):
                raise
            logger.info("No warm-up: a made-up item failed with %s", summarize(error))
            return []
        return [item]

    def preprocess(self, item: list[Any] | dict[str, Any] | str | float | int | bool) -> Any:
        if self._takes_text:
            # On v2, texts often have the shape [rows, 1].
            text = item[0] if isinstance(item, list) and len(item) == 1 else item
            if not isinstance(text, str):
                raise InvalidInput("the model takes a text as each item")
            return text
        if self._columns.width is None and isinstance(item, (str, dict)):
            return item  # The model's first step reads it, as a DictVectorizer does.
        return self._columns.check(item)

    def predict(self, items: list[Any], method: str | None = None) -> list[Any]:
        if method is None:
            method = self.options.get("method", self._methods[0])
        if method not in self._methods:
            choices = ", ".join(self._methods)
            raise InvalidInput(f"the model has no method {quote(method)}. It has {choices}")
        keys = range(len(items)) if self._runs_alone else map(self._kind_of, items)
        return in_groups(partial(self._answer_alike, method), items, keys)

    def _kind_of(self, item: Any) -> Hashable:
        return self._columns.kinds(item) if isinstance(item, list) else isinstance(item, str)

    def _answer_alike(self, method: str, items: list[Any]) -> list[Any]:
        if not isinstance(items[0], list):
            return self._call(method, items, len(items))
        try:
            return self._call(method, self._columns.table(items), len(items))
        except InvalidInput as refusal:
            # A missing value does not show its column's type. It was tried as a number, and the
            # model may want text there.
            gaps = [tuple(value != value for value in row) for row in items]
            if len(set(gaps)) > 1:
                return in_groups(partial(self._answer_alike, method), items, gaps)
            if any(gaps[0]):
                with suppress(InvalidInput):
                    table = self._columns.table(items, missing_as_text=True)
                    return self._call(method, table, len(items))
            raise refusal

    def _call(self, method: str, table: Any, count: int) -> list[Any]:
        try:
            if is_booster(self.model, "xgboost"):
                matrix = require("xgboost", "xgboost").DMatrix(table, nthread=1)
                output = self.model.predict(matrix, validate_features=False)
            elif library_of(self.model) == "lightgbm":
                output = getattr(self.model, method)(table, num_threads=worker_threads())
            else:
                output = getattr(self.model, method)(table)
        except _INPUT_ERRORS as error:
            if _is_models_fault(error):
                raise
            raise InvalidInput(f"the model refused the item: {_reason(error)}") from error
        return _rows_of(output, count)


def _choose_file(folder: Path, wanted: str | None) -> Path:
    loadable = loadable_files(folder)
    likely = [] if wanted else sklearn_files(folder)
    kind = "scikit-learn, XGBoost or LightGBM model"
    return choose_file(likely or loadable, wanted, kind, folder)


def _limit_threads(part: Any) -> None:
    """Replace what was set for training, which may be every core or a GPU."""
    library, threads = library_of(part), worker_threads()
    if is_booster(part, "xgboost"):
        part.set_param({"nthread": threads, "device": "cpu"})
    elif library == "xgboost" and hasattr(part, "n_jobs"):
        part.n_jobs, part.device = threads, "cpu"
    elif "n_jobs" in vars(part):
        # For scikit-learn, several jobs mean a pool of threads or processes in every call.
        part.n_jobs = threads if library == "lightgbm" else 1


def _is_models_fault(error: Exception) -> bool:
    # An estimator that lacks an attribute is unfitted, or was saved by another version.
    lacks_attribute = hasattr(getattr(error, "obj", None), "get_params")
    return lacks_attribute or type(error).__name__ == "NotFittedError"


def _reason(error: Exception) -> str:
    text = str(error) if isinstance(error, ValueError) else summarize(error)
    first = shorten(text.strip().partition("\n")[0], 300)
    return first + (" A null is read as NaN." if "contains NaN" in first else "")


def _rows_of(output: Any, count: int) -> list[Any]:
    if hasattr(output, "tocsr"):  # A dense row may have a million columns.
        matrix = output.tocsr().sorted_indices()
        spans = map(slice, matrix.indptr, matrix.indptr[1:])
        return [{"indices": matrix.indices[each], "values": matrix.data[each]} for each in spans]
    # With several targets, predict_proba gives a table for each.
    is_several = isinstance(output, list) and all(np.ndim(each) == 2 for each in output)
    return split_rows(output if is_several else np.asarray(output), count)
