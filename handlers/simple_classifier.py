"""A SimpleTransformers classifier that answers "unsure" when its score is low.

surehand serve handlers/simple_classifier.py --model-dir outputs/
"""

from __future__ import annotations

from typing import Any

from surehand import SimpleClassifier


class CautiousClassifier(SimpleClassifier):
    def postprocess(self, ranking: Any, min_score: float = 0.6) -> Any:  # type: ignore[override]
        best: Any = super().postprocess(ranking)
        return best if best["score"] >= min_score else {**best, "label": "unsure"}
