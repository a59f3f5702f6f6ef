"""Text classification with a transformers model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from surehand.errors import InvalidInput
from surehand.models.huggingface.text import TextModel, Tokens

Activation = Literal["softmax", "sigmoid", "none"]


class TextPair(TypedDict):
    text: str
    text_pair: str


class Label(TypedDict):
    label: str
    score: float


class TextClassifier(TextModel):
    """Answers as the text-classification pipeline does: `{"label": "POSITIVE", "score": 0.99}`.

    With `top_k`, an answer is a list of that many labels, the best first; null gives them all.
    """

    examples: Sequence[Any] = ("A warm, sharp and very funny film.",)
    _auto_class = "AutoModelForSequenceClassification"

    def preprocess(self, item: str | TextPair) -> Tokens:
        if isinstance(item, str):
            return self._tokenize(item)
        return self._tokenize(item["text"], item["text_pair"])

    def predict(
        self, batch: list[Tokens], function_to_apply: Activation | None = None
    ) -> list[list[float]]:
        import torch

        if self._pads_safely():
            logits = self.model(**self._pad(batch)).logits
        else:
            logits = torch.cat([self.model(**self._pad([tokens])).logits for tokens in batch])
        activation = function_to_apply or self._usual_activation()
        logits = logits.float()
        if activation != "none":
            logits = logits.softmax(-1) if activation == "softmax" else logits.sigmoid()
        scores: list[list[float]] = logits.tolist()
        return scores

    def postprocess(self, scores: list[float], top_k: int | None = 0) -> Label | list[Label]:
        if top_k and top_k < 0:
            raise InvalidInput("top_k must be 1 or more, or null for every label")
        names = self.model.config.id2label
        ranked = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        best = ranked[: 1 if top_k == 0 else top_k]
        labels = [Label(label=str(names[index]), score=scores[index]) for index in best]
        return labels[0] if top_k == 0 else labels

    def _pads_safely(self) -> bool:
        """A decoder finds its last token by the pad token, and XLNet reads the last position."""
        config = self.model.config
        is_masked = "attention_mask" in self.tokenizer.model_input_names
        reads_end = getattr(config, "summary_type", None) in ("last", "mean")
        return is_masked and self._pad_token_id() is not None and not reads_end

    def _usual_activation(self) -> Activation:
        config = self.model.config
        if config.problem_type == "regression":
            return "none"
        is_independent = config.problem_type == "multi_label_classification"
        return "sigmoid" if is_independent or config.num_labels == 1 else "softmax"
