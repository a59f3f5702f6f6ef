"""The handler for cross-encoders, which score a document against a query."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from surehand.core.errors import InvalidInput, SetupError
from surehand.core.tasks import Task, serves, unfit_tasks
from surehand.models.catalog import recognise_sentence_transformers
from surehand.models.huggingface.classifiers import Activation, TextPair
from surehand.models.huggingface.tasks import architecture_of
from surehand.models.item_keys import check_keys
from surehand.models.sentence_transformers.base import (
    Prompting,
    SentenceModel,
    TokenizedPair,
    note_prompting,
)

_SCORING_HEADS = ("ForSequenceClassification", "ForCausalLM")


@serves("rerank")
class Reranker(SentenceModel):
    """An item is a query and a document, or a document alone if `query` is a parameter.

    Its answer is the score that `CrossEncoder.predict` gives, or a list with several labels.
    """

    examples: Sequence[Any] = (["Is the film funny?", "A warm, sharp and very funny film."],)
    _class_name = "CrossEncoder"

    def load(self, model_dir: Path, device: str) -> Any:
        has_scoring_head = architecture_of(model_dir).endswith(_SCORING_HEADS)
        if recognise_sentence_transformers(model_dir) != "Reranker" and not has_scoring_head:
            raise SetupError(f"{model_dir} is not a cross-encoder, so its scores would be random.")
        return super().load(model_dir, device)

    def preprocess(
        self, item: tuple[str, str] | TextPair | str, query: str | None = None
    ) -> tuple[str, str]:
        if isinstance(item, str) and query is not None:
            first, second = query, item
        elif isinstance(item, str) or query is not None:
            raise InvalidInput("send [query, document], or documents with query as a parameter")
        elif isinstance(item, dict):
            check_keys(self, item, ("text", "text_pair", "query"))
            first, second = item["text"], item["text_pair"]
        else:
            first, second = item
        return TokenizedPair((self._clip(first), self._clip(second)))

    def cost(self, pair: Any, prompt: str | None = None) -> int:
        return self._count(pair, prompt, *pair)

    def predict(
        self,
        pairs: list[tuple[str, str]],
        function_to_apply: Activation | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Any]:
        from torch import nn

        activations = {"softmax": nn.Softmax(-1), "sigmoid": nn.Sigmoid(), "none": nn.Identity()}
        activation = activations[function_to_apply] if function_to_apply else None
        note_prompting(pairs, Prompting(None, prompt, prompt_name))
        if features := self._features(pairs, prompt, prompt_name):
            scores = self.model(features)["scores"].float()
            scores = (activation or self.model.activation_fn or nn.Identity())(scores)
            return list((scores.flatten() if self.model.num_labels == 1 else scores).cpu().numpy())
        prompts = self._prompt(prompt, prompt_name)
        return self._run(self.model.predict, pairs, activation_fn=activation, **prompts)

    def _as_items(self, texts: list[str]) -> list[Any]:
        return [(texts[0], text) for text in texts]

    def _probe(self, texts: list[str]) -> Any:
        from torch import nn

        # Compare logits, because a sigmoid near 0 or 1 would hide a difference.
        pairs = [("a good film", text) for text in texts]
        return self.model.predict(pairs, activation_fn=nn.Identity(), show_progress_bar=False)


@unfit_tasks.register(Reranker)
def _unfit(handler: Reranker) -> list[Task]:
    return [] if getattr(handler.model, "num_labels", 1) == 1 else ["rerank"]
