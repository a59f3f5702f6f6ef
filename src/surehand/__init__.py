"""One model handler and one archive, for TorchServe and for the built-in server.

The public API is `__all__`, `surehand.metrics` and `surehand.testing`. Every other module is
private.
"""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each public name is imported from its module on first use, so that importing surehand loads no
# model library. To add one, list it here and, for type checkers, in the imports below.
_MODULES = {
    "Handler": "handler",
    "StreamHandler": "handler",
    "Done": "core.pieces",
    "Usage": "core.pieces",
    "InvalidInput": "core.errors",
    "Request": "core.request",
    "RequestError": "core.errors",
    "Response": "core.response",
    "call": "core.engine.model_calls",
    "serves": "core.tasks",
    "Client": "client",
    "KServeModel": "server.kserve_model",
    "SeldonModel": "adapters.seldon.model",
    "place": "core.devices.placement",
    "accelerate": "core.acceleration.user_models",
    "guarded": "adapters.guard",
    "TextClassifier": "models.huggingface.classifiers",
    "TokenClassifier": "models.huggingface.token_classifier",
    "QuestionAnswerer": "models.huggingface.question_answerer",
    "TextGenerator": "models.huggingface.generators",
    "TextToText": "models.huggingface.generators",
    "ImageClassifier": "models.huggingface.classifiers",
    "AnyPipeline": "models.huggingface.any_pipeline",
    "SimpleClassifier": "models.simple_transformers.classifiers",
    "SimpleMultiLabel": "models.simple_transformers.classifiers",
    "SimpleNER": "models.simple_transformers.ner",
    "SimpleQuestionAnswerer": "models.simple_transformers.question_answerer",
    "SimpleT5": "models.simple_transformers.generators",
    "SimpleSeq2Seq": "models.simple_transformers.generators",
    "SimpleGenerator": "models.simple_transformers.generators",
    "SimpleRepresentation": "models.simple_transformers.representation",
    "Embedder": "models.sentence_transformers.embedders",
    "SparseEmbedder": "models.sentence_transformers.embedders",
    "Reranker": "models.sentence_transformers.reranker",
    "SetFitClassifier": "models.sentence_transformers.setfit",
    "TorchModule": "models.torch_model",
    "KerasModel": "models.keras_model",
    "EasyOCRReader": "models.easyocr",
    "OnnxModel": "models.onnx_model",
    "SklearnModel": "models.estimators.sklearn_model",
}

if TYPE_CHECKING:
    from surehand import metrics as metrics
    from surehand.adapters.guard import guarded as guarded
    from surehand.adapters.seldon.model import SeldonModel as SeldonModel
    from surehand.client import Client as Client
    from surehand.core.acceleration.user_models import accelerate as accelerate
    from surehand.core.devices.placement import place as place
    from surehand.core.engine.model_calls import call as call
    from surehand.core.errors import InvalidInput as InvalidInput
    from surehand.core.errors import RequestError as RequestError
    from surehand.core.pieces import Done as Done
    from surehand.core.pieces import Usage as Usage
    from surehand.core.request import Request as Request
    from surehand.core.response import Response as Response
    from surehand.core.tasks import serves as serves
    from surehand.handler import Handler as Handler
    from surehand.handler import StreamHandler as StreamHandler
    from surehand.models.easyocr import EasyOCRReader as EasyOCRReader
    from surehand.models.estimators.sklearn_model import SklearnModel as SklearnModel
    from surehand.models.huggingface.any_pipeline import AnyPipeline as AnyPipeline
    from surehand.models.huggingface.classifiers import ImageClassifier as ImageClassifier
    from surehand.models.huggingface.classifiers import TextClassifier as TextClassifier
    from surehand.models.huggingface.generators import TextGenerator as TextGenerator
    from surehand.models.huggingface.generators import TextToText as TextToText
    from surehand.models.huggingface.question_answerer import QuestionAnswerer as QuestionAnswerer
    from surehand.models.huggingface.token_classifier import TokenClassifier as TokenClassifier
    from surehand.models.keras_model import KerasModel as KerasModel
    from surehand.models.onnx_model import OnnxModel as OnnxModel
    from surehand.models.sentence_transformers.embedders import Embedder as Embedder
    from surehand.models.sentence_transformers.embedders import SparseEmbedder as SparseEmbedder
    from surehand.models.sentence_transformers.reranker import Reranker as Reranker
    from surehand.models.sentence_transformers.setfit import SetFitClassifier as SetFitClassifier
    from surehand.models.simple_transformers.classifiers import SimpleClassifier as SimpleClassifier
    from surehand.models.simple_transformers.classifiers import SimpleMultiLabel as SimpleMultiLabel
    from surehand.models.simple_transformers.generators import SimpleGenerator as SimpleGenerator
    from surehand.models.simple_transformers.generators import SimpleSeq2Seq as SimpleSeq2Seq
    from surehand.models.simple_transformers.generators import SimpleT5 as SimpleT5
    from surehand.models.simple_transformers.ner import SimpleNER as SimpleNER
    from surehand.models.simple_transformers.question_answerer import (
        SimpleQuestionAnswerer as SimpleQuestionAnswerer,
    )
    from surehand.models.simple_transformers.representation import (
        SimpleRepresentation as SimpleRepresentation,
    )
    from surehand.models.torch_model import TorchModule as TorchModule
    from surehand.server.kserve_model import KServeModel as KServeModel
else:
    __all__ = sorted(_MODULES)

    # A type checker that saw this would accept any misspelt name.
    def __getattr__(name: str) -> Any:
        if name == "metrics":
            return import_module("surehand.metrics")
        if name not in _MODULES:
            raise AttributeError(f"module 'surehand' has no attribute {name!r}")
        if name == "KServeModel" and not find_spec("surehand.server"):
            raise ImportError(
                "an archive has no KServeModel. Import it in a file of its own, and not with *."
            )
        return getattr(import_module(f"surehand.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*sorted(_MODULES), "__version__"]
