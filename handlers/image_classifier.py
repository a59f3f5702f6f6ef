"""A Hugging Face image classifier that answers as TorchServe's own does: `{"tabby": 0.47, ...}`.

surehand serve handlers/image_classifier.py --model-dir FOLDER
"""

from __future__ import annotations

from surehand import ImageClassifier


class ScoresByLabel(ImageClassifier):
    def postprocess(  # type: ignore[override]
        self, scores: list[float], top_k: int | None = 5
    ) -> dict[str, float]:
        return {each["label"]: each["score"] for each in super().postprocess(scores, top_k)}
