"""Loads a scikit-learn-style model from each kind of file."""

from __future__ import annotations

import codecs
import json
import warnings
from pathlib import Path
from typing import Any

from surehand.core.devices.resources import is_out_of_memory
from surehand.core.errors import SetupError, shorten, summarize
from surehand.core.logs import logger
from surehand.models.base import package_of, require
from surehand.models.model_files import format_of, modules_for

_XGBOOST_CLASSES = {
    "classifier": "XGBClassifier",
    "regressor": "XGBRegressor",
    "ranker": "XGBRanker",
}


def load_model(path: Path) -> Any:
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = _read(path)
    except SetupError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise SetupError(f"{path.name} cannot be loaded. {_explain(error, path)}") from error
    finally:
        for text in dict.fromkeys(_describe(each.message) for each in caught):
            logger.warning("%s: %s", path.name, text)
    return model


def _read(path: Path) -> Any:
    kind = format_of(path)
    if kind == "xgboost":
        return _read_xgboost(path)
    if kind == "lightgbm":
        return _read_lightgbm(path)
    if kind == "skops":
        return _read_skops(path)
    return require("joblib", "sklearn").load(path)  # It reads plain pickles too.


def _read_xgboost(path: Path) -> Any:
    """Return what was saved, a Booster or an estimator, since their `predict` methods differ."""
    xgboost = require("xgboost", "xgboost")
    # Given a path, XGBoost would go by its suffix.
    content = bytearray(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    if not content:
        raise EOFError("the file is empty")  # XGBoost would abort the process.
    booster = xgboost.Booster(model_file=content)
    saved = json.loads(booster.attr("scikit_learn") or "{}")
    if saved.get("_estimator_type") not in _XGBOOST_CLASSES:
        return booster
    model = getattr(xgboost, _XGBOOST_CLASSES[saved["_estimator_type"]])()
    model.load_model(content)
    return model


def _read_lightgbm(path: Path) -> Any:
    lightgbm = require("lightgbm", "lightgbm")
    # Reading as text turns CRLF into LF. LightGBM finds its trees by their sizes in bytes.
    text = path.read_text("utf-8-sig")
    # Given part of a file, LightGBM aborts the process, or forgets the categories.
    if "\nend of parameters" not in text:
        raise EOFError("the file ends too early")
    return lightgbm.Booster(model_str=text)


def _read_skops(path: Path) -> Any:
    """Trust the file as a pickle is trusted. The commands check one that came from the Hub."""
    require("skops", "sklearn")
    from skops import io

    return io.load(path, trusted=io.get_untrusted_types(file=path))


def _explain(error: Exception, path: Path) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        package = package_of(error.name)
        return (
            f"It needs the module {error.name}, which is not installed: run `pip install {package}`"
            ". If the module is your own, import it in a subclass of this handler."
        )
    cause = summarize(error).partition(" Stack trace:")[0].rstrip(".")
    if not isinstance(error, (ImportError, AttributeError)):
        return f"{cause}. The file is damaged, or another version of its library saved it."
    if "__main__" in modules_for(path):
        return (
            f"{cause}. It uses code from the script that saved it. Move that code to a module, "
            "save the model again, and import the module in a subclass of this handler."
        )
    return f"{cause}. Install the versions of the libraries that saved it."


def _describe(warning: Any) -> str:
    if hasattr(warning, "original_sklearn_version"):
        saved, current = warning.original_sklearn_version, warning.current_sklearn_version
        return (
            f"scikit-learn {saved} saved it and this is {current}, so its answers may differ. "
            f"To match, run `pip install scikit-learn=={saved}`."
        )
    return shorten(" ".join(str(warning).split()), 500)
