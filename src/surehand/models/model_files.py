"""Recognises ONNX files and scikit-learn-style models, and the packages that each one needs.

The command line imports this module, so it never unpickles a file.
"""

from __future__ import annotations

import codecs
import re
import sys
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from surehand.models.base import require

PICKLE_SUFFIXES = (".joblib", ".pkl", ".pickle")
_BOOSTER_SUFFIXES = (".json", ".ubj", ".bst", ".xgb", ".txt", ".lgb", ".model")
# These suffixes are used for nothing else, so a file with the wrong content is a damaged model.
_FORMAT_BY_SUFFIX = {
    ".skops": "skops",
    ".ubj": "xgboost",
    ".bst": "xgboost",
    ".xgb": "xgboost",
    ".lgb": "lightgbm",
}
_XGBOOST_START = re.compile(rb'\{\s*"learner"\s*:\s*\{|\{L\0{7}\x07learner\{|binf')
_LIGHTGBM_START = re.compile(rb"tree\r?\nversion=v\d")
_MODULES_BY_FORMAT = {
    "pickle": ("joblib", "pandas", "sklearn"),
    "skops": ("pandas", "sklearn", "skops"),
    "xgboost": ("sklearn", "xgboost"),
    "lightgbm": ("lightgbm",),
}
_BOOSTER_TYPES = {
    "xgboost.core.Booster",
    *(f"xgboost.sklearn.XGB{name}" for name in ("Classifier", "Regressor", "Ranker")),
    *(f"xgboost.sklearn.XGBRF{name}" for name in ("Classifier", "Regressor")),
    "lightgbm.basic.Booster",
    *(f"lightgbm.sklearn.LGBM{name}" for name in ("Classifier", "Regressor", "Ranker")),
    "collections.OrderedDict",  # LightGBM keeps its scores in one.
}
_MODEL_LIBRARIES = {"sklearn", "xgboost", "lightgbm", "catboost"}

# How a pickle names a class's module, before protocol 4 and since. `pickletools` cannot be used,
# because joblib writes raw arrays between the opcodes.
_OLD_REFERENCE = re.compile(rb"c([A-Za-z_]\w{0,99})[\w.]{0,200}\n[A-Za-z_][\w.]{0,200}\n[pqr]")
_NEW_REFERENCE = re.compile(
    rb"\x8c.([A-Za-z_]\w{0,99})[\w.]{0,200}\x94(?:\x95.{8})?(?:\x8c.[\w.]{1,200}\x94|h.|j.{4})\x93",
    re.DOTALL,
)
_SKOPS_REFERENCE = re.compile(rb'"__module__": "(\w+)')
# The module that opens a file with each start. Python may have been built without bz2 or lzma.
_OPENERS = {b"\x1f\x8b": "gzip", b"BZ": "bz2", b"\xfd7": "lzma", b"]\0": "lzma"}
_LZ4_START = b"\x04\x22\x4d\x18"
_BLOCK = 1 << 20
_OVERLAP = 1 << 10
_MAX_BLOCKS = 256


def onnx_files(folder: Path) -> list[Path]:
    """Return the ONNX files in the folder or else in onnx/, where the Hub's exports are."""
    return _files(folder, [".onnx"]) or _files(folder / "onnx", [".onnx"])


def sklearn_files(folder: Path) -> list[Path]:
    """Return the files that seem to hold a scikit-learn, XGBoost or LightGBM model."""
    return [path for path in loadable_files(folder) if _seems_a_model(path)]


def loadable_files(folder: Path) -> list[Path]:
    """Return `sklearn_files`, and any other pickle, which may hold a class of the user's own."""
    candidates = _files(folder, (*PICKLE_SUFFIXES, *_BOOSTER_SUFFIXES, ".skops"))
    return [path for path in candidates if format_of(path)]


def format_of(path: Path) -> str | None:
    """Return "pickle", "skops", "xgboost", "lightgbm", or None for any other file."""
    suffix = path.suffix.lower()
    if suffix in PICKLE_SUFFIXES:
        return "pickle"
    # The content decides, because KServe names both XGBoost's and LightGBM's files model.bst.
    start = _start_of(path).removeprefix(codecs.BOM_UTF8)
    if _XGBOOST_START.match(start):
        return "xgboost"
    return "lightgbm" if _LIGHTGBM_START.match(start) else _FORMAT_BY_SUFFIX.get(suffix)


def can_run_code(path: Path) -> bool:
    """Return whether loading this file can run code of its author's choice."""
    if format_of(path) != "skops":
        return format_of(path) == "pickle"
    require("skops", "sklearn")
    from skops.io import get_untrusted_types

    try:
        return bool(set(get_untrusted_types(file=path)) - _BOOSTER_TYPES)
    except Exception:  # A file that skops cannot inspect is not known to be safe.
        return True


def modules_for(path: Path) -> set[str]:
    """Return the top-level modules that serving this file needs, besides the standard library's.

    They may include the user's own, and `__main__`. Only a pickle's first 256 MiB are searched,
    and nothing is found inside one that is compressed with lz4.
    """
    if path.suffix.lower() == ".onnx":
        return {"onnx", "onnxruntime"}
    modules = {*_MODULES_BY_FORMAT.get(format_of(path) or "", ()), *_named_in(path, _MAX_BLOCKS)}
    return modules - {*getattr(sys, "stdlib_module_names", ()), "__builtin__", "copy_reg"}


def _files(folder: Path, suffixes: Collection[str]) -> list[Path]:
    # macOS leaves a ._model.onnx beside model.onnx in the archives that it makes.
    paths = (path for path in folder.glob("[!.]*") if path.suffix.lower() in suffixes)
    return sorted(path for path in paths if path.is_file())


def _start_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(256)
    return b""


def _seems_a_model(path: Path) -> bool:
    if format_of(path) != "pickle" or path.stem.lower() == "model":
        return True
    return bool(_named_in(path, 1) & {*_MODEL_LIBRARIES, "lz4"})


def _named_in(path: Path, blocks: int) -> set[str]:
    """Return the top-level modules that the first `blocks` MiB of a pickle or skops file name."""
    kind, data = format_of(path), b""
    found: set[str] = set()
    if kind not in ("pickle", "skops"):
        return set()
    if _start_of(path).startswith(_LZ4_START):
        return {"lz4"}
    pattern = _SKOPS_REFERENCE if kind == "skops" else None
    # Each decompressor has errors of its own. The load reports a file that cannot be read.
    with suppress(Exception):
        for _, block in zip(range(blocks), _blocks_of(path, kind)):
            is_new = block[:2] in (b"\x80\x04", b"\x80\x05")
            pattern = pattern or (_NEW_REFERENCE if is_new else _OLD_REFERENCE)
            data = data[-_OVERLAP:] + block
            found.update(name.decode() for name in pattern.findall(data))
            if b"_sklearn_version" in data:  # Every subclass of BaseEstimator saves this.
                found.add("sklearn")
    return found


def _blocks_of(path: Path, kind: str) -> Iterator[bytes]:
    start = _start_of(path)
    if kind == "skops":
        with zipfile.ZipFile(path) as archive, archive.open("schema.json") as schema:
            yield from iter(partial(schema.read, _BLOCK), b"")
        return
    with import_module(_OPENERS.get(start[:2], "io")).open(path, "rb") as file:
        if not start.startswith(b"x"):
            yield from iter(partial(file.read, _BLOCK), b"")
            return
        inflater = zlib.decompressobj()  # This is joblib's default compression.
        while not inflater.eof and (packed := inflater.unconsumed_tail or file.read(_BLOCK)):
            yield inflater.decompress(packed, _BLOCK)
