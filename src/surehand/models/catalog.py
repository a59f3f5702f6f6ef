"""The list of ready-made handlers, and the rules that choose one for a model folder.

The command line imports this module, so it reads files and never imports torch, numpy or a handler.
The package's docstring gives the steps for adding a handler.
"""

from __future__ import annotations

import zipfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.models.base import check_installed, read_json
from surehand.models.model_files import onnx_files, sklearn_files


@dataclass(frozen=True)
class CatalogEntry:
    """What the command line knows about a ready-made handler without importing it."""

    class_name: str
    """The name under which `surehand` exports the handler."""
    modules: tuple[str, ...]
    """The libraries that the handler imports, besides torch. `pack` lists them as requirements."""
    extra: str
    """The extra of surehand that installs those libraries."""

    def check_installed(self) -> None:
        for module in self.modules:
            check_installed(module, self.extra)


_SIMPLE_MODULES = ("simpletransformers", "transformers")
# Keras runs on any back end, but an archive must require the ones that it was tested with.
_KERAS_MODULES = ("keras", *filter(find_spec, ("tensorflow", "jax", "PIL")))

CATALOG = (
    CatalogEntry("TextClassifier", ("transformers",), "transformers"),
    CatalogEntry("TokenClassifier", ("transformers",), "transformers"),
    CatalogEntry("QuestionAnswerer", ("transformers",), "transformers"),
    CatalogEntry("TextGenerator", ("transformers",), "transformers"),
    CatalogEntry("TextToText", ("transformers",), "transformers"),
    CatalogEntry("ImageClassifier", ("transformers", "PIL"), "transformers"),
    CatalogEntry("AnyPipeline", ("transformers", "PIL"), "transformers"),
    CatalogEntry("SimpleClassifier", _SIMPLE_MODULES, "simpletransformers"),
    CatalogEntry("SimpleMultiLabel", _SIMPLE_MODULES, "simpletransformers"),
    CatalogEntry("SimpleNER", _SIMPLE_MODULES, "simpletransformers"),
    CatalogEntry("SimpleQuestionAnswerer", _SIMPLE_MODULES, "simpletransformers"),
    CatalogEntry("SimpleT5", _SIMPLE_MODULES, "simpletransformers"),
    CatalogEntry("SimpleSeq2Seq", _SIMPLE_MODULES, "simpletransformers"),
    CatalogEntry("SimpleGenerator", _SIMPLE_MODULES, "simpletransformers"),
    CatalogEntry("SimpleRepresentation", _SIMPLE_MODULES, "simpletransformers"),
    CatalogEntry("Embedder", ("sentence_transformers",), "sentence-transformers"),
    CatalogEntry("Reranker", ("sentence_transformers",), "sentence-transformers"),
    CatalogEntry("KerasModel", _KERAS_MODULES, "keras"),
    CatalogEntry("EasyOCRReader", ("easyocr",), "easyocr"),
    CatalogEntry("TorchModule", (), ""),
    CatalogEntry("OnnxModel", ("onnx", "onnxruntime"), "onnx"),
    # What this one needs depends on the file: see `model_files.modules_for`.
    CatalogEntry("SklearnModel", (), "sklearn"),
)

_BY_NAME = {entry.class_name: entry for entry in CATALOG}
_OWN_HANDLER = "Write a handler (surehand new NAME) and give it the model with --model-dir."


def choose(folder: Path, title: str, options: Collection[str] = ()) -> CatalogEntry:
    """Return the handler for the model in `folder`. Error messages call the folder `title`."""
    if "task" in options and (folder / "config.json").is_file():
        return _BY_NAME["AnyPipeline"]
    # Each function returns a handler's class name or None, and the first name wins. The first two
    # libraries save folders that are also transformers folders, so they come before transformers.
    for recognise in (
        recognise_simple_transformers,
        recognise_sentence_transformers,
        recognise_transformers,
        recognise_keras,
        recognise_easyocr,
        recognise_torch,
        recognise_onnx,
        recognise_sklearn,
    ):
        name = None
        # Any tool may have written a config.json, so its values may be of any type.
        with suppress(AttributeError, LookupError, TypeError):
            name = recognise(folder)
        if name:
            return _BY_NAME[name]
    raise SetupError(f"No ready-made handler fits {title}. {_hint(folder, title)}")


def _hint(folder: Path, title: str) -> str:
    if weights := sorted([*folder.glob("*.pt"), *folder.glob("*.pth")]):
        return f"{weights[0].name} is neither TorchScript nor torch.export's. {_OWN_HANDLER}"
    if (code := sorted(folder.glob("*.py"))) and not (folder / "config.json").exists():
        return f"To serve a handler, name its file, as in {Path(title, code[0].name)}."
    return _OWN_HANDLER


# transformers

_HANDLER_BY_TASK = {
    "text-classification": "TextClassifier",
    "token-classification": "TokenClassifier",
    "question-answering": "QuestionAnswerer",
    "text-generation": "TextGenerator",
    "text2text-generation": "TextToText",
    "image-classification": "ImageClassifier",
}
# These architectures take more than text, although the name of their head does not say so. Each row
# is a prefix, a suffix and a task. In both tables, the first match wins.
_TASK_BY_FAMILY = (
    ("Tapas", "ForQuestionAnswering", "table-question-answering"),
    ("LayoutLM", "ForQuestionAnswering", "document-question-answering"),
    ("Whisper", "ForConditionalGeneration", "automatic-speech-recognition"),
    ("Moonshine", "ForConditionalGeneration", "automatic-speech-recognition"),
    ("Speech2Text", "ForConditionalGeneration", "automatic-speech-recognition"),
    ("", "SpeechEncoderDecoderModel", "automatic-speech-recognition"),
    ("", "VitsModel", "text-to-audio"),
    ("", "CLIPModel", "zero-shot-image-classification"),
    ("Siglip", "SiglipModel", "zero-shot-image-classification"),
    ("Siglip", "Siglip2Model", "zero-shot-image-classification"),
    ("Owl", "ForObjectDetection", "zero-shot-object-detection"),
    ("GroundingDino", "ForObjectDetection", "zero-shot-object-detection"),
    ("XLM", "WithLMHeadModel", "fill-mask"),
    ("Flaubert", "WithLMHeadModel", "fill-mask"),
)
_TASK_BY_HEAD = {
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering", "ForQuestionAnsweringSimple"),
    "text-generation": ("ForCausalLM", "LMHeadModel"),
    "text2text-generation": ("ForConditionalGeneration", "MTModel", "EncoderDecoderModel"),
    "fill-mask": ("ForMaskedLM",),
    "image-classification": ("ForImageClassification", "ForImageClassificationWithTeacher"),
    "object-detection": ("ForObjectDetection",),
    "image-segmentation": ("Segmentation",),
    "depth-estimation": ("ForDepthEstimation",),
    "audio-classification": ("ForAudioClassification",),
    "automatic-speech-recognition": ("ForCTC",),
}
_GENERATING = ("text-generation", "text2text-generation")
_TEXT_ONLY = (*_GENERATING, "text-classification", "token-classification", "question-answering")


def recognise_transformers(folder: Path) -> str | None:
    task = task_of(folder)
    return _HANDLER_BY_TASK.get(task, "AnyPipeline") if task else None


def task_of(folder: Path) -> str | None:
    """Return the pipeline task that the saved model was trained for, judged by its config.json."""
    config = read_json(folder / "config.json")
    names = config.get("architectures") if isinstance(config, dict) else None
    if not isinstance(names, list) or not names or not isinstance(names[0], str):
        return None
    name = names[0]
    for family, head, task in _TASK_BY_FAMILY:
        if name.startswith(family) and name.endswith(head):
            return task
    found = next((task for task, heads in _TASK_BY_HEAD.items() if name.endswith(heads)), None)
    if found in _GENERATING and "vision_config" in config:
        return "image-text-to-text"
    processor = read_json(folder / "preprocessor_config.json") if found in _TEXT_ONLY else None
    # The model takes images or audio, despite its head.
    if processor and isinstance(processor, dict):
        is_audio = "sampling_rate" in processor and found == "text-classification"
        return "audio-classification" if is_audio else None
    if found == "text-generation" and config.get("is_encoder_decoder") is True:
        return "text2text-generation"  # The first T5 models are named WithLMHeadModel.
    return found


def architecture_of(folder: Path) -> str:
    """Return the name of the saved model's class, or "" if config.json gives none."""
    return str((read_json(folder / "config.json").get("architectures") or [""])[0])


# SimpleTransformers

ARGS_FILE = "model_args.json"
_HANDLER_BY_WRAPPER = {
    "ClassificationModel": "SimpleClassifier",
    "MultiLabelClassificationModel": "SimpleMultiLabel",
    "NERModel": "SimpleNER",
    "QuestionAnsweringModel": "SimpleQuestionAnswerer",
    "T5Model": "SimpleT5",
    "Seq2SeqModel": "SimpleSeq2Seq",
    "LanguageGenerationModel": "SimpleGenerator",
    "RepresentationModel": "SimpleRepresentation",
}


def recognise_simple_transformers(folder: Path) -> str | None:
    architecture = architecture_of(folder)
    # Only SimpleTransformers defines these two architectures, so they identify the folder.
    if architecture.endswith("ForMultiLabelSequenceClassification"):
        return "SimpleMultiLabel"
    if architecture.endswith("ForTextRepresentation"):
        return "SimpleRepresentation"
    saved = read_json(folder / ARGS_FILE)
    wrapper = str(saved.get("model_class"))
    if wrapper == "QuestionAnsweringModel" and saved.get("model_type") != "auto":
        return None  # SimpleTransformers can no longer run these models, but QuestionAnswerer can.
    return _HANDLER_BY_WRAPPER.get(wrapper)


# sentence-transformers

_HANDLER_BY_MODEL_TYPE = {"SentenceTransformer": "Embedder", "CrossEncoder": "Reranker"}


def recognise_sentence_transformers(folder: Path) -> str | None:
    if (folder / "modules.json").is_file():
        saved = read_json(folder / "config_sentence_transformers.json")
        return _HANDLER_BY_MODEL_TYPE.get(saved.get("model_type", "SentenceTransformer"))
    # An older cross-encoder is a transformers classifier whose config names an activation function.
    config = read_json(folder / "config.json")
    is_cross_encoder = "sbert_ce_default_activation_function" in config or "activation_fn" in (
        config.get("sentence_transformers") or {}
    )
    return "Reranker" if is_cross_encoder else None


# Keras

_UNZIPPED_KERAS_FILES = ("config.json", "metadata.json", "model.weights.h5")
_WEIGHTS_ONLY_ENDINGS = ("weights.h5", "tf_model.h5")


def recognise_keras(folder: Path) -> str | None:
    return "KerasModel" if keras_files(folder) else None


def keras_files(folder: Path) -> list[Path]:
    """Return the saved Keras models in the folder. An unzipped model is the folder itself."""
    if all((folder / name).is_file() for name in _UNZIPPED_KERAS_FILES):
        return [folder]
    older = [path for path in folder.glob("*.h5") if not path.name.endswith(_WEIGHTS_ONLY_ENDINGS)]
    return sorted(folder.glob("*.keras")) or sorted(older)


# EasyOCR

_DETECTOR_FILE = "craft_mlt_25k.pth"


def recognise_easyocr(folder: Path) -> str | None:
    return "EasyOCRReader" if (easyocr_weights_folder(folder) / _DETECTOR_FILE).is_file() else None


def easyocr_weights_folder(folder: Path) -> Path:
    """Return the folder of the weights. EasyOCR's own folder, ~/.EasyOCR, has them in model/."""
    return folder / "model" if (folder / "model" / _DETECTOR_FILE).is_file() else folder


# TorchScript and torch.export

_TORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".ts", ".jit", ".torchscript")
# These members identify each format. A zip file from `torch.save` has none of them.
_SCRIPTED = {"constants.pkl"}
_EXPORTED = {"models/model.json", "serialized_exported_program.json"}


def recognise_torch(folder: Path) -> str | None:
    return "TorchModule" if torch_files(folder) else None


def torch_files(folder: Path) -> list[Path]:
    """Return the files in the folder that `torch.jit.save` or `torch.export.save` wrote."""
    candidates = (path for path in sorted(folder.iterdir()) if path.suffix in _TORCH_SUFFIXES)
    return [path for path in candidates if _zip_members(path) & (_SCRIPTED | _EXPORTED)]


def is_exported(path: Path) -> bool:
    return bool(_zip_members(path) & _EXPORTED)


def _zip_members(path: Path) -> set[str]:
    """Return the names in a zip file without the top folder, which torch names after the file."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {name.split("/", 1)[-1] for name in archive.namelist()}
    return set()


# ONNX, scikit-learn, XGBoost and LightGBM


def recognise_onnx(folder: Path) -> str | None:
    return "OnnxModel" if onnx_files(folder) else None


def recognise_sklearn(folder: Path) -> str | None:
    return "SklearnModel" if sklearn_files(folder) else None
