"""The list of ready-made handlers, and the rules that choose one for a model folder.

The command line imports this module, so it reads files and never imports torch, numpy or a handler.
docs/architecture.md gives the steps for adding a handler.
"""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from surehand.core.errors import SetupError, quote
from surehand.models import unserved
from surehand.models.base import check_installed, read_json, read_object
from surehand.models.huggingface.peft_folders import adapter_folders, check_has_base
from surehand.models.huggingface.tasks import architecture_of, task_of
from surehand.models.model_files import can_run_code, loadable_files, onnx_files, sklearn_files
from surehand.models.unserved import Unserved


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
    CatalogEntry("SparseEmbedder", ("sentence_transformers",), "sentence-transformers"),
    CatalogEntry("SetFitClassifier", ("sentence_transformers",), "sentence-transformers"),
    CatalogEntry("KerasModel", _KERAS_MODULES, "keras"),
    CatalogEntry("EasyOCRReader", ("easyocr",), "easyocr"),
    CatalogEntry("TorchModule", (), ""),
    CatalogEntry("OnnxModel", ("onnx", "onnxruntime"), "onnx"),
    # What this one needs depends on the file: see `model_files.modules_for`.
    CatalogEntry("SklearnModel", (), "sklearn"),
)

_BY_NAME = {entry.class_name: entry for entry in CATALOG}


def choose(folder: Path, title: str, options: Mapping[str, Any] | None = None) -> CatalogEntry:
    """Return the handler for the model in `folder`. Error messages call the folder `title`."""
    for adapter in adapter_folders(folder):
        check_has_base(adapter, title)
    try:
        if name := _asked_for(folder, options or {}) or _recognise(folder):
            return _BY_NAME[name]
        reason = unserved.explain(folder, title)
    except Unserved as error:
        reason = str(error)
    raise SetupError(f"No ready-made handler fits {title}. {reason}")


def _asked_for(folder: Path, options: Mapping[str, Any]) -> str | None:
    if "task" in options and (folder / "config.json").is_file():
        return "AnyPipeline"
    return "OnnxModel" if str(options.get("file")).lower().endswith(".onnx") else None


def _recognise(folder: Path) -> str | None:
    """Ask each library in turn. One that knows a folder and cannot serve it raises `Unserved`."""
    unserved.refuse_other_libraries(folder)
    # The order matters. A SetFit folder, for example, also holds a sentence-transformers model,
    # which would answer with vectors instead of labels.
    if name := (
        recognise_simple_transformers(folder)
        or recognise_setfit(folder)
        or recognise_sentence_transformers(folder)
        or recognise_transformers(folder)
    ):
        if architecture_of(folder):
            unserved.refuse_conversions(folder)
        return name
    if name := recognise_keras(folder) or recognise_easyocr(folder) or recognise_torch(folder):
        return name
    # Pickles and exports often lie beside a transformers model, and are not that model.
    unserved.refuse_unknown_task(folder)
    if onnx_files(folder):
        return "OnnxModel"
    return "SklearnModel" if sklearn_files(folder) else None


def files_that_run_code(folder: Path, entry: CatalogEntry) -> list[Path]:
    """Return the files that this handler may load, and whose format lets a file run code."""
    if entry.class_name in ("SklearnModel", "SetFitClassifier"):
        return list(filter(can_run_code, loadable_files(folder)))
    if entry.class_name == "KerasModel":  # Only the newer format has a safe mode to rely on.
        return [path for path in keras_files(folder) if path.suffix == ".h5"]
    if entry.class_name == "EasyOCRReader":
        return sorted(easyocr_weights_folder(folder).glob("*.pth"))
    return torch_files(folder) if entry.class_name == "TorchModule" else []


# transformers

_HANDLER_BY_TASK = {
    "text-classification": "TextClassifier",
    "token-classification": "TokenClassifier",
    "question-answering": "QuestionAnswerer",
    "text-generation": "TextGenerator",
    "text2text-generation": "TextToText",
    "image-classification": "ImageClassifier",
}


def recognise_transformers(folder: Path) -> str | None:
    task = task_of(folder)
    return _HANDLER_BY_TASK.get(task, "AnyPipeline") if task else None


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
# LanguageModelingModel is in neither table: it only trains, and saves a plain transformers model.
_UNSERVED_WRAPPERS = ("ConvAIModel", "MultiModalClassificationModel", "RetrievalModel")


def recognise_simple_transformers(folder: Path) -> str | None:
    architecture = architecture_of(folder)
    # Only SimpleTransformers defines these two architectures, so they identify the folder.
    if architecture.endswith("ForMultiLabelSequenceClassification"):
        return "SimpleMultiLabel"
    if architecture.endswith("ForTextRepresentation"):
        return "SimpleRepresentation"
    saved = read_object(folder / ARGS_FILE)
    wrapper = str(saved.get("model_class"))
    if wrapper == "QuestionAnsweringModel" and saved.get("model_type") != "auto":
        return None  # SimpleTransformers can no longer run these models, but QuestionAnswerer can.
    if wrapper in _UNSERVED_WRAPPERS:
        raise Unserved(f"SimpleTransformers' {wrapper}")
    return _HANDLER_BY_WRAPPER.get(wrapper)


# SetFit and sentence-transformers

SETFIT_CONFIG = "config_setfit.json"
SETFIT_HEAD = "model_head.pkl"
_HANDLER_BY_MODEL_TYPE = {
    "SentenceTransformer": "Embedder",
    "CrossEncoder": "Reranker",
    "SparseEncoder": "SparseEmbedder",
}


def recognise_setfit(folder: Path) -> str | None:
    if "span_context" in read_object(folder / SETFIT_CONFIG):
        raise Unserved("one half of a SetFit model for aspect-based sentiment")
    is_setfit = any((folder / name).is_file() for name in (SETFIT_CONFIG, SETFIT_HEAD))
    return "SetFitClassifier" if is_setfit else None


def recognise_sentence_transformers(folder: Path) -> str | None:
    if (folder / "modules.json").is_file():
        saved = read_object(folder / "config_sentence_transformers.json")
        kind = str(saved.get("model_type") or "SentenceTransformer")
        if "pylate." in str(read_json(folder / "modules.json")):
            raise Unserved("a ColBERT model from PyLate")
        if kind not in _HANDLER_BY_MODEL_TYPE:
            raise Unserved(f"a sentence-transformers model of the type {quote(kind)}")
        return _HANDLER_BY_MODEL_TYPE[kind]
    # An older cross-encoder is a transformers classifier whose config names an activation function.
    config = read_object(folder / "config.json")
    own = config.get("sentence_transformers")
    has_activation = isinstance(own, dict) and "activation_fn" in own
    has_older_one = "sbert_ce_default_activation_function" in config
    return "Reranker" if has_activation or has_older_one else None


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
