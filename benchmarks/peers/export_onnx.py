"""Export an embedder or reranker for Infinity, fastembed and sentence-transformers on ONNX.

It writes two model folders, OUT/float32 and OUT/int8, each with its graph in model.onnx.
"""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import onnx
from onnxruntime.quantization import quantize_dynamic
from optimum.exporters.onnx import onnx_export_from_model
from optimum.onnxruntime import AutoOptimizationConfig, ORTOptimizer
from transformers import AutoModel, AutoModelForSequenceClassification

_TASKS = {
    "embedder": (AutoModel, "feature-extraction"),
    "reranker": (AutoModelForSequenceClassification, "text-classification"),
}


def copy_without_weights(source: Path, out: Path) -> None:
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors", "*.bin", "onnx"))
    if (saved := source / "sentence_bert_config.json").exists():
        # Infinity and fastembed ignore this limit, and would answer differently for a long text.
        limit = json.loads(saved.read_text())["max_seq_length"]
        _edit(out / "config.json", max_position_embeddings=limit)
        _edit(out / "tokenizer_config.json", model_max_length=limit, max_length=limit)


def _edit(file: Path, **changes: Any) -> None:
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


def export_optimized(task: str, source: Path, scratch: Path) -> Path:
    """O2 is the highest of optimum's levels that approximates nothing."""
    model_class, optimum_task = _TASKS[task]
    # ONNX Runtime recognises attention, and fuses it, only in its eager form.
    model = model_class.from_pretrained(source, attn_implementation="eager")
    onnx_export_from_model(model, scratch, task=optimum_task, do_validation=False)
    ORTOptimizer.from_pretrained(scratch).optimize(AutoOptimizationConfig.O2(), scratch)
    return scratch / "model_optimized.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=_TASKS)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--reduce-range", action="store_true", help="for a CPU without VNNI")
    options = parser.parse_args()
    exact, int8 = options.out / "float32", options.out / "int8"
    for folder in (exact, int8):
        copy_without_weights(options.source, folder)
    with tempfile.TemporaryDirectory() as scratch:
        optimized = export_optimized(options.task, options.source, Path(scratch))
        shutil.move(optimized, exact / "model.onnx")
    # Quantising the embedding table as well would cost accuracy and gain no speed.
    quantize_dynamic(
        exact / "model.onnx",
        int8 / "model.onnx",
        op_types_to_quantize=["MatMul", "Attention"],
        per_channel=True,
        reduce_range=options.reduce_range,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


if __name__ == "__main__":
    main()
