"""The handler for token classification, such as named entities, with a transformers model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from surehand.core.errors import InvalidInput
from surehand.models.base import check_range
from surehand.models.huggingface.text import TokenWindow, WindowedModel, WindowedText

Aggregation = Literal["none", "simple", "first", "average", "max"]


class Entity(TypedDict, total=False):
    """A token has `entity` and `index`, and a group of tokens has `entity_group`."""

    entity: str
    entity_group: str
    score: float
    index: int
    word: str
    start: int | None
    end: int | None


class TokenClassifier(WindowedModel):
    """Answers as the token-classification pipeline does, with a list of entities.

    A long text is truncated, unless `stride` asks for windows that overlap by that many tokens.
    """

    examples: Sequence[Any] = ("Ada Lovelace was born in London.",)
    _auto_class = "AutoModelForTokenClassification"

    def load(self, model_dir: Path, device: str) -> Any:
        model = super().load(model_dir, device)
        from transformers import TokenClassificationPipeline

        # Only the pipeline's postprocess is used, which joins tokens into entities.
        self._pipeline = TokenClassificationPipeline(
            model=model, tokenizer=self.tokenizer, device=model.device
        )
        return model

    def preprocess(self, text: str, stride: int | None = None) -> WindowedText:
        if stride is None:
            cut = self.tokenizer(self._clip(text), truncation=True, max_length=self.max_length)
            encoding = cut.encodings[0] if self.tokenizer.is_fast else None
            return WindowedText(text, [TokenWindow(self._readable(dict(cut)), encoding)])
        self._need_offsets("stride")
        room = self.max_length - self.tokenizer.num_special_tokens_to_add()
        self._check_fits(text, room, check_range("stride", stride, 0, room - 1), "text")
        return WindowedText(text, self._windows(text, truncation="longest_first", overlap=stride))

    def predict(
        self,
        passages: list[WindowedText],
        aggregation_strategy: Aggregation = "none",
        ignore_labels: Sequence[str] = ("O",),
    ) -> list[list[Entity]]:
        from transformers.pipelines.token_classification import AggregationStrategy

        if aggregation_strategy not in ("none", "simple"):
            self._need_offsets(f'aggregation_strategy "{aggregation_strategy}"')
        return [
            self._pipeline.postprocess(
                [self._output(passage.text, *each) for each in zip(passage.windows, logits)],
                aggregation_strategy=AggregationStrategy(aggregation_strategy),
                ignore_labels=set(ignore_labels),
            )
            for passage, logits in zip(passages, self._logits_by_window(passages))
        ]

    def _output(self, text: str, window: TokenWindow, logits: Any) -> dict[str, Any]:
        """Build the dict that the pipeline's forward step would pass to its `postprocess`."""
        import torch

        ids, encoding = window.tokens["input_ids"], window.encoding
        if encoding is None:
            added = set(self.tokenizer("")["input_ids"])
            is_special = [token in added for token in ids]
        else:
            is_special = encoding.special_tokens_mask
        return {
            "sentence": text,
            "logits": logits[None],
            "input_ids": [ids],
            "special_tokens_mask": torch.tensor([is_special]),
            "offset_mapping": None if encoding is None else [encoding.offsets],
        }

    def _need_offsets(self, parameter: str) -> None:
        if not self.tokenizer.is_fast:
            raise InvalidInput(f"{parameter} needs a fast tokenizer, which this model lacks")
