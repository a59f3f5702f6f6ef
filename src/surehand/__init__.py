"""One model handler and one archive, for TorchServe and KServe.

The public API is `__all__` and `surehand.testing`. Every other module is private.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surehand.adapters.guard import guarded
    from surehand.adapters.seldon.model import SeldonModel
    from surehand.core.acceleration.accelerate import accelerate
    from surehand.core.devices.placement import place
    from surehand.core.errors import InvalidInput
    from surehand.handler import Handler
    from surehand.models.easyocr import EasyOCRReader
    from surehand.models.huggingface.any_pipeline import AnyPipeline
    from surehand.models.huggingface.generators import TextGenerator, TextToText
    from surehand.models.huggingface.image_classifier import ImageClassifier
    from surehand.models.huggingface.question_answerer import QuestionAnswerer
    from surehand.models.huggingface.text_classifier import TextClassifier
    from surehand.models.huggingface.token_classifier import TokenClassifier
    from surehand.models.keras.handler import KerasModel
    from surehand.models.sentence_transformers import Embedder, Reranker
    from surehand.models.simple_transformers.classifiers import SimpleClassifier, SimpleMultiLabel
    from surehand.models.simple_transformers.generators import (
        SimpleGenerator,
        SimpleSeq2Seq,
        SimpleT5,
    )
    from surehand.models.simple_transformers.ner import SimpleNER
    from surehand.models.simple_transformers.question_answerer import SimpleQuestionAnswerer
    from surehand.models.simple_transformers.representation import SimpleRepresentation
    from surehand.models.torch_module.handler import TorchModule
    from surehand.server.kserve_model import KServeModel

__version__ = "0.1.0"

__all__ = [
    "AnyPipeline",
    "EasyOCRReader",
    "Embedder",
    "Handler",
    "ImageClassifier",
    "InvalidInput",
    "KServeModel",
    "KerasModel",
    "QuestionAnswerer",
    "Reranker",
    "SeldonModel",
    "SimpleClassifier",
    "SimpleGenerator",
    "SimpleMultiLabel",
    "SimpleNER",
    "SimpleQuestionAnswerer",
    "SimpleRepresentation",
    "SimpleSeq2Seq",
    "SimpleT5",
    "TextClassifier",
    "TextGenerator",
    "TextToText",
    "TokenClassifier",
    "TorchModule",
    "accelerate",
    "guarded",
    "place",
]

_HOMES = {
    "Handler": "handler",
    "InvalidInput": "core.errors",
    "KServeModel": "server.kserve_model",
    "SeldonModel": "adapters.seldon.model",
    "place": "core.devices.placement",
    "accelerate": "core.acceleration.accelerate",
    "guarded": "adapters.guard",
    "TextClassifier": "models.huggingface.text_classifier",
    "TokenClassifier": "models.huggingface.token_classifier",
    "QuestionAnswerer": "models.huggingface.question_answerer",
    "TextGenerator": "models.huggingface.generators",
    "TextToText": "models.huggingface.generators",
    "ImageClassifier": "models.huggingface.image_classifier",
    "AnyPipeline": "models.huggingface.any_pipeline",
    "SimpleClassifier": "models.simple_transformers.classifiers",
    "SimpleMultiLabel": "models.simple_transformers.classifiers",
    "SimpleNER": "models.simple_transformers.ner",
    "SimpleQuestionAnswerer": "models.simple_transformers.question_answerer",
    "SimpleT5": "models.simple_transformers.generators",
    "SimpleSeq2Seq": "models.simple_transformers.generators",
    "SimpleGenerator": "models.simple_transformers.generators",
    "SimpleRepresentation": "models.simple_transformers.representation",
    "Embedder": "models.sentence_transformers",
    "Reranker": "models.sentence_transformers",
    "TorchModule": "models.torch_module.handler",
    "KerasModel": "models.keras.handler",
    "EasyOCRReader": "models.easyocr",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'surehand' has no attribute {name!r}")
    if name == "KServeModel" and not find_spec("surehand.server"):
        raise ImportError("an archive has no KServeModel. Import it in a file of its own.")
    return getattr(import_module(f"surehand.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
