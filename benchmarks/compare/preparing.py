"""What is made before any server starts: archives, tuned settings and the peers' ONNX files."""

from __future__ import annotations

import base64
import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from benchmarks.compare.servers import PEER_CODE, CannotRun, last_error, python_of
from benchmarks.measuring import cpu_name
from benchmarks.peers.peer_model import QUERY
from support.servers import SUREHAND, pack, surehand


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Have `make` write a file or folder, unless an earlier run did so to the end."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            make(Path(scratch, path.name))
            Path(scratch, path.name).rename(path)
    return path


def surehand_archive(source: Path, out: Path, config: Path | None = None) -> Path:
    return pack(source, out, *(["--config", config] if config else []))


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


def tune(task: str, source: Path, samples: list[str], flags: list[str], out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = _write_samples(task, samples, Path(scratch))
        command = [*SUREHAND, "tune", source, "--samples", path, "--out", out, "--force", *flags]
        subprocess.run(command, check=True)


def _write_samples(task: str, samples: list[str], folder: Path) -> Path:
    if task == "image classifier":
        for number, image in enumerate(samples):
            (folder / f"{number}.jpg").write_bytes(base64.b64decode(image))
        return folder
    items = [[QUERY, text] for text in samples] if task == "reranker" else samples
    (file := folder / "samples.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in items))
    return file


def read_settings(config: Path) -> dict[str, Any]:
    return yaml.safe_load(config.read_text("utf-8")).get("surehand") or {}


def _weight_bits() -> int:
    """Without VNNI, sums of full-range int8 weights saturate and the answers are at chance."""
    return 8 if "vnni" in cpu_name() else 7


def export_for_specialists(task: str, source: Path, kept: Path) -> Path:
    """A folder with a model folder for each precision."""

    def export(out: Path) -> None:
        command = [python_of("onnx-libraries"), PEER_CODE / "export_onnx.py"]
        flags = ["--reduce-range"] if _weight_bits() == 7 else []
        result = surehand(task, source, out, *flags, command=command)
        if result.returncode:
            raise CannotRun(f"optimum could not export it: {last_error(result.stdout)}")

    return made_once(kept / f"onnx-{_weight_bits()}-bits", export)


def export_classifier(source: str, precision: str, kept: Path) -> Path:
    file = kept / f"{precision}-{_weight_bits()}-bits.onnx"
    return made_once(file, lambda out: _export(source, precision, out))


def _export(model_folder: str, precision: str, out: Path) -> None:
    """The usual recipe: torch's exporter, then ONNX Runtime's dynamic quantisation."""
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    dtype = torch.float32 if precision == "int8" else getattr(torch, precision)
    model = AutoModelForSequenceClassification.from_pretrained(model_folder, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    example = tokenizer(["a film", "a long and bad film"], padding=True, return_tensors="pt")
    names = ["input_ids", "attention_mask"]
    exported = out.with_name("exported.onnx") if precision == "int8" else out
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
    if precision == "int8":
        quantize_dynamic(exported, out, reduce_range=_weight_bits() == 7)
