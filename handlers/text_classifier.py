"""A Hugging Face text classifier that admits doubt.

surehand serve handlers/text_classifier.py --model-dir FOLDER
"""

from __future__ import annotations

from typing import Any

from surehand import TextClassifier


class CautiousClassifier(TextClassifier):
    def postprocess(
        self, scores: list[float], top_k: int | None = 0, min_score: float = 0.0
    ) -> Any:
        """A new keyword argument is a new request parameter."""
        answer = super().postprocess(scores, top_k)
        if isinstance(answer, list):
            return [label for label in answer if label["score"] >= min_score]
        return answer if answer["score"] >= min_score else {**answer, "label": "unsure"}
