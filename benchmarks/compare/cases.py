"""The models of the comparison, with the rows and the amount of work that each one gets."""

from __future__ import annotations

from typing import NamedTuple

from benchmarks.compare.rows import BUILT_IN, SPECIALISTS, STOCK, TITLES
from benchmarks.compare.workloads import Load
from benchmarks.measuring import MODEL

SHORT, PASSAGES, IMAGES = "short texts", "passages", "images"


class Case(NamedTuple):
    task: str
    model: str
    rows: tuple[str, ...]
    """Those that run unless `--servers` names others."""
    loads: dict[str, Load]
    """For each kind of input, sized so that a float32 measurement takes a few seconds."""
    rounds: int = 1
    tune_seconds: int = 0
    tune_samples: int = 0
    batch_sizes: tuple[int, ...] = ()
    """Those to search for the stock servers on a CPU, unless the task's library sorts its texts."""


_SMALL_ROWS = ("mosec", *SPECIALISTS, *BUILT_IN)
# A base-size model hides the cost of the server, so the rows that share a graph or a torch model
# would be equally fast. The int8 graph runs only in the library with the least overhead.
_BASE_ROWS = tuple(
    row for row in _SMALL_ROWS if row not in ("mosec", "infinity-int8", "st-onnx-int8")
)
_SMALL_LOADS = {SHORT: Load(40, 64, 256, 1.5), PASSAGES: Load(9, 24, 24, 0)}
_BASE_LOADS = {SHORT: Load(15, 48, 48, 0), PASSAGES: Load(3, 6, 6, 0)}
_GENERAL_ROWS = tuple(row for row in TITLES if row not in SPECIALISTS)

CASES = {
    "classifier": Case(
        "classifier",
        MODEL,
        tuple(
            row for row in _GENERAL_ROWS if row not in ("torchserve-matched", "litserve-matched")
        ),
        {SHORT: Load(), PASSAGES: Load(5, 12, 12, 0)},
        rounds=3,
        tune_seconds=90,
        tune_samples=360,
        batch_sizes=(1, 2, 4, 8, 16, 32),
    ),
    "minilm": Case(
        "embedder", "sentence-transformers/all-MiniLM-L6-v2", _SMALL_ROWS, _SMALL_LOADS, 1, 45, 360
    ),
    "mpnet": Case(
        "embedder", "sentence-transformers/all-mpnet-base-v2", _BASE_ROWS, _BASE_LOADS, 1, 90, 128
    ),
    "modernbert": Case(
        "embedder", "answerdotai/ModernBERT-base", _BASE_ROWS, _BASE_LOADS, 1, 90, 128
    ),
    "reranker": Case(
        "reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", _SMALL_ROWS, _SMALL_LOADS, 1, 45, 360
    ),
    "resnet": Case(
        "image classifier",
        "microsoft/resnet-50",
        ("kserve", "mosec", *BUILT_IN),
        {IMAGES: Load(15, 64, 64, 0)},
        tune_seconds=60,
        tune_samples=128,
        batch_sizes=(1, 2, 4, 8),
    ),
    "simple": Case(
        "simple classifier",
        MODEL,
        ("kserve", "mosec", "surehand"),
        {SHORT: Load(9, 32, 32, 0), PASSAGES: Load(5, 16, 16, 0)},
        batch_sizes=(1, 4, 8),
    ),
    "no-op": Case("no-op", "", (*STOCK, "surehand-torchserve", "surehand"), {SHORT: Load()}, 3),
}
