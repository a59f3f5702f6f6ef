"""What is made before any server starts: archives, tuned settings and the peers' ONNX file."""

from __future__ import annotations

import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import yaml

from benchmarks.compare.servers import PEER_CODE
from benchmarks.measuring import cpu_name
from support.servers import SUREHAND, pack, surehand


def surehand_archive(source: Path, out: Path, config: Path | None = None) -> Path:
    return pack(source, out, *(["--config", config] if config else ["--no-trial"]))


def stock_store(model_folder: str, store: Path) -> Path:
    """A model store with the stock handler's archive."""
    store.mkdir()
    (private := store.with_name(f"{store.name}-tmp")).mkdir()
    files = ",".join(filter(None, [model_folder, str(PEER_CODE / "peer_model.py")]))
    result = surehand(
        *("--model-name", "model", "--version", "1.0", "--archive-format", "zip-store"),
        *("--handler", PEER_CODE / "on_torchserve.py", "--extra-files", files),
        *("--export-path", store),
        command=[sys.executable, "-m", "model_archiver.model_packaging"],
        env={"TMPDIR": str(private)},
    )
    assert result.returncode == 0, result.stdout
    return store


def tune(source: Path, samples: list[str], device: str, out: Path) -> None:
    samples_file = out.with_suffix(".txt")
    samples_file.write_text("".join(f"{text}\n" for text in samples), "utf-8")
    flags = ["--samples", samples_file, "--out", out, "--force", "--set", f"device={device}"]
    subprocess.run([*SUREHAND, "tune", source, *flags], check=True)


def read_settings(config: Path) -> dict[str, Any]:
    return yaml.safe_load(config.read_text("utf-8")).get("surehand") or {}


def export_onnx(model_folder: str, precision: str, out: Path) -> Path:
    """The usual recipe: torch's exporter, then ONNX Runtime's dynamic quantisation."""
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    dtype = torch.float32 if precision == "int8" else getattr(torch, precision)
    model = AutoModelForSequenceClassification.from_pretrained(model_folder, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    example = tokenizer(["a film", "a long and bad film"], padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask"]
    exported = out / "exported.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            tuple(example[name] for name in names),
            exported,
            input_names=names,
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            dynamo=False,
        )
    if precision != "int8":
        return exported
    # Without VNNI, sums of full-range weights saturate and the answers are at chance.
    quantize_dynamic(exported, out / "int8.onnx", reduce_range="vnni" not in cpu_name())
    return out / "int8.onnx"
