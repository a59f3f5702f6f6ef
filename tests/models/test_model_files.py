import pickle
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from support.tabular_models import classifier, onnx_model, save_pickle, sklearn_model
from surehand.models import catalog
from surehand.models.model_files import format_of, modules_for, onnx_files, sklearn_files

BASE = {"joblib", "pandas", "sklearn"}


def test_only_models_are_recognised(tmp_path):
    for name, text in {
        "config.json": '{"model": {"learner": {}}}',
        "vocab.txt": "tree\nversion\n",
        "requirements.txt": "scikit-learn\nlightgbm\n",
        "spiece.model": "\n\x0e",
        "._model.onnx": "",
        "._model.pkl": "",
    }.items():
        (tmp_path / name).write_text(text)
    save_pickle(tmp_path, {"sklearn": 1, "xgboost": 2}, "tokenizer.pkl")
    save_pickle(tmp_path, ["a", "b"], "columns.joblib")
    (tmp_path / "folder.onnx").mkdir()
    assert sklearn_files(tmp_path) == onnx_files(tmp_path) == []
    save_pickle(tmp_path, classifier(), "Churn.PKL")
    assert sklearn_files(tmp_path) == [tmp_path / "Churn.PKL"]


@pytest.mark.parametrize(
    "saving",
    [
        *({"protocol": protocol} for protocol in (2, 3, 4, 5)),
        *({"compress": (name, 1)} for name in ("zlib", "gzip", "bz2", "xz", "lzma")),
    ],
    ids=str,
)
def test_a_pickles_modules_are_found_after_its_arrays(tmp_path, saving):
    held = [classifier(), np.zeros(200_000), yaml.YAMLError(), Fraction(1)]
    path = save_pickle(tmp_path, held, "churn.joblib", **saving) / "churn.joblib"
    assert modules_for(path) == {*BASE, "numpy", "yaml"}
    assert sklearn_files(tmp_path) == [path]


def test_the_oldest_protocol(tmp_path):
    (tmp_path / "old.pkl").write_bytes(pickle.dumps(classifier(), 0))
    assert modules_for(tmp_path / "old.pkl") == {*BASE, "numpy"}


STARTS = [b"", b"x\x9c", b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"]\0\0", b"\x80\x04", b"PK\3\4"]


@given(st.sampled_from(STARTS), st.binary(), st.sampled_from(["model.pkl", "model.skops"]))
def test_a_damaged_file_is_left_for_the_loader_to_report(tmp_path_factory, start, rest, name):
    path = tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(start + rest)
    assert sklearn_files(path.parent) == [path]
    assert "sklearn" in modules_for(path)
    assert format_of(path) in ("pickle", "skops")


def test_the_catalog_chooses_these_handlers_without_importing_a_library(tmp_path):
    folders = [onnx_model(tmp_path / "a"), sklearn_model(tmp_path / "b")]
    code = (
        f"import sys, pathlib, {catalog.__name__} as catalog\n"
        "print(*(catalog.choose(pathlib.Path(each), '').class_name for each in sys.argv[1:]),"
        " *{'numpy', 'sklearn', 'onnx', 'joblib'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, *folders], text=True)
    assert printed.split() == ["OnnxModel", "SklearnModel"]
