"""Which files of a Hugging Face repository to download, judged by their names alone.

A file is downloaded unless a rule here leaves it out, because no list can name every file that a
tokenizer or a model's own code reads.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from surehand.core.acceleration.plan import PREPARED
from surehand.core.model_config import CONFIG_NAMES
from surehand.torchserve_files.secret_files import any_of

_UNUSED_FOLDERS = re.compile(
    rf"\..*|checkpoint[-_]\d+.*|last-checkpoint|global_step\d+|runs|wandb|{PREPARED}"
)
_UNUSED_FILES = any_of(
    (
        # The model card and its illustrations.
        *(".*", "readme*", "*.pdf", "*.html", "*.ipynb", "*.png", "*.jpg", "*.jpeg", "*.gif"),
        *("*.webp", "*.svg", "*.mp4", "*.wav", "*.mp3", "*.flac", "*.ogg"),
        # Training state and data.
        *("optimizer.*", "*optim_states.pt", "scheduler.pt", "scheduler.bin", "rng_state*.pth"),
        *("random_states_*.pkl", "trainer_state.json", "training_args.bin", "events.out.*"),
        *("*.log", "*.parquet", "*.arrow"),
        # A server's settings, which are the operator's to choose.
        *CONFIG_NAMES,
        # Packed copies.
        *("*.zip", "*.tar", "*.tar.gz", "*.tgz", "*.mar"),
    )
)
# No ready-made handler runs these. Each pattern may also name a folder.
_OTHER_RUNTIMES = {
    "GGUF": any_of(("*.gguf", "*.ggml", "ggml*.bin", "*.llamafile")),
    "TensorFlow": any_of(("tf_model*.h5*", "saved_model.pb", "variables", "*.tflite")),
    "Flax": any_of(("*.msgpack", "flax_model*")),
    "Rust": any_of(("*.ot",)),
    "OpenVINO": any_of(("openvino", "openvino_*")),
    "Core ML": any_of(("coreml", "*.mlmodel", "*.mlpackage", "*.mlmodelc")),
    "NeMo": any_of(("*.nemo",)),
}

# The forms in which transformers saves weights, in the order in which it looks for them. Each row
# is the file that it looks for, and a pattern for all the files of that form.
_SHARD = r"-\d+-of-\d+"
_FORMS = (
    ("model.safetensors", r"model\.safetensors"),
    (
        "model.safetensors.index.json",
        rf"model\.safetensors\.index\.json|[a-z_]*model(\.safetensors)?{_SHARD}\.safetensors",
    ),
    ("pytorch_model.bin", r"pytorch_model\.bin"),
    ("pytorch_model.bin.index.json", rf"pytorch_model\.bin\.index\.json|\w*model{_SHARD}\.bin"),
)
# Beside one of those forms, these hold the same weights again.
_COPY = re.compile(
    r"(consolidated.*|(pytorch_|open_clip_(pytorch_)?)?model([._-](fp|bf)\d+.*)?)"
    r"\.(safetensors|bin|pt|pth|pt2|ckpt|h5|keras)"
    r"|(consolidated|model|pytorch_model)\..*index.*\.json"
)
_COPY_FOLDERS = ("onnx", "original", "metal")
_ONNX = re.compile(r"(?P<stem>.+)\.onnx([._]data.*)?")
_ONNX_VARIANT = re.compile(r"[._-](fp16|quant|q?u?int\d|q\d|bnb4|optimized|O\d).*")
# Of two files with one stem, the first is left out if the second is there.
_PREFERRED = (
    (".bin", ".safetensors"),
    (".h5", ".keras"),
    (".onnx", ".keras"),
    (".pkl", ".skops"),
    (".joblib", ".skops"),
)
_WEIGHTS = any_of(
    ("*.safetensors", "*.bin", "*.pt*", "*.onnx", "*.keras", "*.h5", "*.pkl", "*.joblib", "*.skops")
)


def needed(names: Iterable[str]) -> list[str]:
    """The files that the model's library would read, with one copy of each folder's weights."""
    paths = {path for path in map(PurePosixPath, names) if not _is_unused(path)}
    return sorted(str(path) for path in paths if not _is_copy(path, paths))


def named(names: Iterable[str], file: str | None) -> list[str]:
    """The file that the option `handler.file` names, with its external data if it is ONNX."""
    pattern = rf"(onnx/)?{re.escape(file or '')}([._]data.*)?"
    found = (name for name in names if file and re.fullmatch(pattern, name))
    return [name for name in found if not _is_unused(PurePosixPath(name))]


def only_runtime(names: Collection[str]) -> str | None:
    """The runtime that the weights are for, if there are none that surehand would download."""
    if any(_WEIGHTS.match(PurePosixPath(name).name) for name in needed(names)):
        return None
    return next(filter(None, (_runtime_of(PurePosixPath(name)) for name in sorted(names))), None)


def _runtime_of(path: PurePosixPath) -> str | None:
    found = (name for name, files in _OTHER_RUNTIMES.items() if any(map(files.match, path.parts)))
    return next(found, None)


def _is_unused(path: PurePosixPath) -> bool:
    if path.is_absolute() or not path.name or _UNUSED_FILES.match(path.name.lower()):
        return True
    return any(map(_UNUSED_FOLDERS.fullmatch, path.parent.parts)) or bool(_runtime_of(path))


def _is_copy(path: PurePosixPath, paths: Collection[PurePosixPath]) -> bool:
    def form_in(folder: PurePosixPath) -> str | None:
        return next((files for first, files in _FORMS if folder / first in paths), None)

    if form := form_in(path.parent):
        if re.fullmatch(form, path.name):
            return False
        if _COPY.fullmatch(path.name) or any(re.fullmatch(each, path.name) for _, each in _FORMS):
            return True
    onnx = _ONNX.fullmatch(path.name)
    for folder in path.parents:
        if form_in(folder) and (onnx or path.relative_to(folder).parts[0] in _COPY_FOLDERS):
            return True
    if onnx:
        plain = _ONNX_VARIANT.sub("", onnx["stem"])
        if plain != onnx["stem"] and path.with_name(f"{plain}.onnx") in paths:
            return True
    return any(path.suffix == old and path.with_suffix(new) in paths for old, new in _PREFERRED)
