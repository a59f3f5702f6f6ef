"""The handler for SetFit, whose model is an embedder with a small classifier on its vectors."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from surehand.core.errors import InvalidInput, SetupError
from surehand.models.base import read_object
from surehand.models.catalog import SETFIT_CONFIG, SETFIT_HEAD
from surehand.models.estimators.loading import load_model
from surehand.models.sentence_transformers.embedders import DenseModel, embed


class SetFitClassifier(DenseModel):
    """An item is a text, and its answer is what `SetFitModel.predict` gives, usually a label.

    It runs the two parts itself, so that the embedder is as fast as `Embedder`, and a scikit-learn
    head needs no setfit.
    """

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        if not (model_dir / SETFIT_HEAD).is_file():
            raise SetupError(
                f"{model_dir} has no {SETFIT_HEAD}, so it cannot classify. Save the model with "
                "SetFitModel.save_pretrained."
            )
        body = super().load(model_dir, device)
        self.__settings = read_object(model_dir / SETFIT_CONFIG)
        self.head = load_model(model_dir / SETFIT_HEAD)
        return body

    def cost(self, text: Any) -> int:
        return self._count(text, None, text)

    def predict(
        self, texts: list[str], method: Literal["predict", "predict_proba"] = "predict"
    ) -> list[Any]:
        import numpy as np
        import torch

        if not hasattr(self.head, method):
            raise InvalidInput(f"this model's head, a {type(self.head).__name__}, has no {method}")
        normalizes = bool(self.__settings.get("normalize_embeddings"))
        vectors: Any = np.stack(embed(self, texts, normalizes))
        if isinstance(self.head, torch.nn.Module):
            vectors = torch.from_numpy(vectors)
        result = getattr(self.head, method)(vectors)
        if isinstance(result, list):  # A head with several outputs gives an array for each.
            result = np.stack(result, axis=1)
        labels = self.__settings.get("labels")
        return [
            labels[int(answer)] if labels and isinstance(answer, (int, float)) else answer
            for answer in result.tolist()
        ]
