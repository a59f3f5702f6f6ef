"""A Hugging Face token classifier that finds whole entities, in long texts too.

surehand serve handlers/token_classifier.py --model-dir FOLDER
"""

from __future__ import annotations

from typing import Any

from surehand import TokenClassifier


class EntityFinder(TokenClassifier):
    """These hooks take no keyword arguments, so a request can set no parameters."""

    def preprocess(self, text: str) -> Any:  # type: ignore[override]
        return super().preprocess(text, stride=self.max_length // 4)

    def predict(self, passages: list[Any]) -> list[Any]:  # type: ignore[override]
        return super().predict(passages, aggregation_strategy="first")
