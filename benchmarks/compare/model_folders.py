"""Turn a downloaded model into the folder that its task's library would have saved."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from benchmarks.compare.preparing import made_once

_MAX_TOKENS = 512


def folder_for(task: str, source: Path, kept: Path) -> Path:
    if task == "embedder" and not (source / "modules.json").exists():
        return made_once(kept / "model", lambda out: _add_mean_pooling(source, out))
    if task == "simple classifier" and not (source / "model_args.json").exists():
        return made_once(kept / "model", lambda out: _save_wrapper(source, out))
    return source


def _add_mean_pooling(source: Path, out: Path) -> None:
    """Write the older format by hand, because the peers' sentence-transformers read no other."""
    shutil.copytree(source, out)
    (out / "1_Pooling").mkdir()
    width = json.loads((out / "config.json").read_text())["hidden_size"]
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    files = {
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(modules.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": _MAX_TOKENS},
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            "pooling_mode_mean_tokens": True,
        },
    }
    for name, content in files.items():
        (out / name).write_text(json.dumps(content))


def _save_wrapper(source: Path, out: Path) -> None:
    from simpletransformers.classification import ClassificationModel

    model_type = json.loads((source / "config.json").read_text())["model_type"]
    wrapper = ClassificationModel(model_type, str(source), use_cuda=False)
    wrapper.save_model(str(out), model=wrapper.model)
