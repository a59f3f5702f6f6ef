"""A Hugging Face text classifier that answers "unsure" when its score is low.

surehand serve handlers/text_classifier.py --model-dir FOLDER
"""

from __future__ import annotations

from typing import Any

from surehand import TextClassifier


class CautiousClassifier(TextClassifier):
    def postprocess(
        self, scores: list[float], top_k: int | None = 0, min_score: float = 0.0
    ) -> Any:
        """Each keyword argument, such as `min_score`, becomes a request parameter."""
        answer = super().postprocess(scores, top_k)
        if isinstance(answer, list):
            return [label for label in answer if label["score"] >= min_score]
        return answer if answer["score"] >= min_score else {**answer, "label": "unsure"}
