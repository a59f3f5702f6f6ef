"""Choosing the stretches of a context that answer a question."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spans:
    """The candidate answers in one window of a context."""

    encoding: Any
    side: int
    """Which of the two tokenised texts is the context."""
    positions: list[int]
    """Those of the context's tokens."""
    chances: Any
    """For each token of the window, its chances of starting and of ending the answer."""

    @classmethod
    def from_logits(cls, logits: Any, encoding: Any, side: int, cls_token_id: int | None) -> Spans:
        import torch

        in_context = torch.tensor([each == side for each in encoding.sequence_ids])
        # A model points at its classification token to say that there is no answer.
        allowed = in_context | torch.tensor([each == cls_token_id for each in encoding.ids])
        chances = logits.masked_fill(~allowed[:, None], -10_000).softmax(0)
        return cls(encoding, side, in_context.nonzero()[:, 0].tolist(), chances)

    @property
    def no_answer_score(self) -> float:
        return float(self.chances[0].prod())

    def best(self, count: int, max_tokens: int, whole_words: bool) -> list[tuple[float, int, int]]:
        """The score, first character and end of each, the best first."""
        starts, ends = self.chances[self.positions].unbind(1)
        scores = starts.outer(ends).triu().tril(max_tokens - 1).flatten()
        top = scores.topk(min(count, len(scores)))
        return [
            (score, *self._characters(divmod(index, len(starts)), whole_words))
            for score, index in zip(top.values.tolist(), top.indices.tolist())
            if score > 0
        ]

    def _characters(self, span: tuple[int, int], whole_words: bool) -> tuple[int, int]:
        start, end = (self._extent(self.positions[index], whole_words) for index in span)
        return start[0], end[1]

    def _extent(self, token: int, whole_word: bool) -> Any:
        word = self.encoding.token_to_word(token) if whole_word else None
        if word is None:
            return self.encoding.token_to_chars(token)
        return self.encoding.word_to_chars(word, self.side)
