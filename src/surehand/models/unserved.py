"""Names the kind of a folder that no ready-made handler serves, and says what to do with it."""

from __future__ import annotations

from pathlib import Path

from surehand.core.errors import SetupError
from surehand.models.base import read_object
from surehand.models.damaged_files import check_not_damaged
from surehand.models.huggingface.peft_folders import has_weights
from surehand.models.huggingface.tasks import architecture_of
from surehand.models.model_files import onnx_files

OWN_HANDLER = "Write a handler (surehand new NAME) and give it the model with --model-dir."
_ORIGINAL = "Serve the model that it was converted from, or write a handler (surehand new NAME)."

# These libraries add layers or steps to a transformers model, which alone would do another task.
_BUILT_ON_TRANSFORMERS = {
    "gliner_config.json": "a GLiNER model",
    "model_index.json": "a Diffusers pipeline",
    "artifact.metadata": "a ColBERT model",
    "hf_quant_config.json": "a TensorRT Model Optimizer checkpoint",
}
_CONVERSIONS = {
    "*.gguf": "a GGUF file",
    "openvino_*.xml": "an OpenVINO export",
    "tf_model*.h5": "a transformers model with only TensorFlow's weights",
    "flax_model*.msgpack": "a transformers model with only Flax's weights",
    "*.mlpackage": "a Core ML package",
    "*.tflite": "a TensorFlow Lite file",
    "*.engine": "a TensorRT engine",
    "*vocabulary.[jt]*": "a CTranslate2 model",
}
_OTHER_LIBRARIES = {
    "saved_model.pb": "a TensorFlow SavedModel",
    "*/saved_model.pb": "a TensorFlow SavedModel",
    "config.cfg": "a spaCy pipeline",
    "open_clip_config.json": "an OpenCLIP model",
    "hyperparams.yaml": "a SpeechBrain model",
    "*.nemo": "a NeMo model",
    "*.cbm": "a CatBoost model",
    "*.ftz": "a fastText model",
    "*.pdiparams": "a Paddle model",
    "MLmodel": "an MLflow model",
}
_STATE_DICTS = ("*.pt", "*.pt2", "*.pth", "*.ckpt", "*.safetensors", "pytorch_model.bin")


class Unserved(SetupError):
    """Raised for a folder of a known kind that no ready-made handler serves."""

    def __init__(self, kind: str, cure: str = OWN_HANDLER) -> None:
        super().__init__(f"It holds {kind}. {cure}")


def refuse_other_libraries(folder: Path) -> None:
    """Refuse another library's folder, which could be mistaken for a transformers model."""
    config = read_object(folder / "config.json")
    for name, kind in _BUILT_ON_TRANSFORMERS.items():
        # A quantiser that transformers knows also names itself in config.json.
        if (folder / name).is_file() and "quantization_config" not in config:
            raise Unserved(kind)
    if architecture_of(folder) and "group_size" in str(config.get("quantization")):
        raise Unserved("an MLX model", _ORIGINAL)


def refuse_conversions(folder: Path) -> None:
    """Refuse a transformers model whose weights are in a format that transformers cannot read."""
    if has_weights(folder) or any(folder.glob("*.safetensors")):
        return
    if exports := onnx_files(folder):
        raise Unserved(
            f"an ONNX export of a {architecture_of(folder) or 'transformers model'}",
            "To send text, serve the original model with --set runtime=onnx. To send tensors, add "
            f"--set handler.file={exports[0].name}.",
        )
    _refuse_first(folder, _CONVERSIONS, _ORIGINAL)


def refuse_unknown_task(folder: Path) -> None:
    """Refuse a transformers model that has no task, whatever other files lie beside it."""
    architecture = architecture_of(folder)
    if not (architecture or "model_type" in read_object(folder / "config.json")):
        return
    refuse_conversions(folder)
    if not has_weights(folder):
        return
    cure = (
        "Name a pipeline's task, as in --set handler.task=feature-extraction. For the mean of a "
        "text's token vectors, serve a file that has `from surehand import Embedder`, with this "
        "folder as --model-dir."
    )
    if "size" in read_object(folder / "preprocessor_config.json"):
        cure = "Name a pipeline's task, as in --set handler.task=image-feature-extraction."
    kind = f"a transformers {architecture or 'model'}, whose task surehand cannot tell"
    raise Unserved(kind, cure)


def explain(folder: Path, title: str) -> str:
    """Return advice for a folder that no rule recognised. Raise `Unserved` if its kind is known."""
    _refuse_first(folder, _OTHER_LIBRARIES, OWN_HANDLER)
    _refuse_first(folder, _CONVERSIONS, _ORIGINAL)
    check_not_damaged(sorted(folder.iterdir()))
    if weights := sorted(file for pattern in _STATE_DICTS for file in folder.glob(pattern)):
        return (
            f"{weights[0].name} is neither TorchScript nor torch.export's. If it is a state_dict, "
            f"it needs the class of its model. {OWN_HANDLER} The guide to other libraries has one."
        )
    if steps := [each for each in folder.glob("checkpoint-*") if each.is_dir()]:
        last = max(steps, key=lambda each: (len(each.name), each.name))
        return (
            f"It holds only a training's checkpoints. Name one, such as {Path(title, last.name)}."
        )
    if (code := sorted(folder.glob("*.py"))) and not (folder / "config.json").exists():
        return f"To serve a handler, name its file, as in {Path(title, code[0].name)}."
    return OWN_HANDLER


def _refuse_first(folder: Path, kinds: dict[str, str], cure: str) -> None:
    for pattern, kind in kinds.items():
        if any(folder.glob(pattern)):
            raise Unserved(kind, cure)
