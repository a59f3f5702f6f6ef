"""Text classification with a transformers model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

from surehand.models.huggingface.batching import BatchedModel
from surehand.models.huggingface.labels import Activation, Label, best_labels, scores_of
from surehand.models.huggingface.text import Tokens

__all__ = ["Label", "TextClassifier", "TextPair"]


class TextPair(TypedDict):
    text: str
    text_pair: str


class _Text(TypedDict):
    text: str


class TextOrPair(_Text, total=False):
    text_pair: str


class TextClassifier(BatchedModel):
    """Answers as the text-classification pipeline does: `{"label": "POSITIVE", "score": 0.99}`.

    With `top_k`, an answer is a list of that many labels, the best first; null gives them all.
    """

    examples: Sequence[Any] = ("A warm, sharp and very funny film.",)
    _auto_class = "AutoModelForSequenceClassification"

    def _decides(self, network: Any) -> str | None:
        by_problem = {"regression": None, "multi_label_classification": "each"}
        return by_problem.get(network.config.problem_type, "best")

    def preprocess(self, item: str | tuple[str, str] | TextOrPair) -> Tokens:
        if isinstance(item, str):
            return self._tokenize(item)
        if not isinstance(item, dict):
            return self._tokenize(*item)
        if "text_pair" in item:
            return self._tokenize(item["text"], item["text_pair"])
        return self._tokenize(item["text"])

    def predict(
        self, batch: list[Tokens], function_to_apply: Activation | None = None
    ) -> list[list[float]]:
        config = self.model.config
        # BART and T5 refuse a batch whose rows differ in their number of end tokens.
        end = config.eos_token_id if config.is_encoder_decoder else -1
        ends = [tokens["input_ids"].count(end) for tokens in batch]
        return scores_of(self._logits_as_if_alone(batch, ends), config, function_to_apply)

    def postprocess(self, scores: list[float], top_k: int | None = 0) -> Label | list[Label]:
        if top_k == 0:
            return best_labels(scores, self.model.config, 1)[0]
        return best_labels(scores, self.model.config, top_k)
