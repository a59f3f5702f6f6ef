"""The handler for extractive question answering with a transformers model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from surehand.core.errors import InvalidInput, SetupError
from surehand.models.base import check_range
from surehand.models.huggingface.text import Tokens, WindowedModel, WindowedText, count_tokens
from surehand.models.item_keys import check_keys

# Question-answering models are usually trained with these sizes.
_WINDOW_TOKENS = 384
_OVERLAP_TOKENS = 128
_MAX_ANSWERS = 100


class Question(TypedDict):
    question: str
    context: str


class Answer(TypedDict):
    score: float
    start: int
    end: int
    answer: str


def check_answer_count(top_k: int) -> None:
    check_range("top_k", top_k, 1, _MAX_ANSWERS)


class QuestionAnswerer(WindowedModel):
    """Answers as transformers 4's question-answering pipeline does, with part of the context.

    With a `top_k` over 1, an answer is a list of up to that many, the best first.
    """

    examples: Sequence[Any] = ({"question": "Who sang?", "context": "Nina sang. We listened."},)
    _auto_class = "AutoModelForQuestionAnswering"

    def load(self, model_dir: Path, device: str) -> Any:
        model = super().load(model_dir, device)
        if not self.tokenizer.is_fast:
            raise SetupError(
                f"{model_dir} has no fast tokenizer, which is needed to find an answer in its "
                "context. Add its tokenizer.json."
            )
        if "max_length" not in self.options:
            self.max_length = min(self.max_length, _WINDOW_TOKENS)
        # Models that pad on the left, such as XLNet, are trained with the context first.
        self._context_side = 1 if self.tokenizer.padding_side == "right" else 0
        return model

    def preprocess(self, item: Question, doc_stride: int | None = None) -> WindowedText:
        check_keys(self, item, ("question", "context"))
        question, context = item["question"], item["context"]
        if not question.strip() or not context.strip():
            raise InvalidInput(f"the {'context' if question.strip() else 'question'} is empty")
        room = self.max_length - self.tokenizer.num_special_tokens_to_add(pair=True)
        if doc_stride is None:
            doc_stride = min(self.max_length // 2, _OVERLAP_TOKENS)
        check_range("doc_stride", doc_stride, 0, room - 2)
        # The question must leave room for each window to reach past its overlap with the previous
        # one.
        room -= count_tokens(self.tokenizer, question, room - doc_stride - 1, "question")
        self._check_fits(context, room, doc_stride, "context")
        texts = (question, context) if self._context_side else (context, question)
        truncation = "only_second" if self._context_side else "only_first"
        return WindowedText(
            context, self._windows(*texts, truncation=truncation, overlap=doc_stride)
        )

    def predict(
        self,
        passages: list[WindowedText],
        top_k: int = 1,
        max_answer_len: int = 15,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> list[Answer | list[Answer]]:
        check_answer_count(top_k)
        check_range("max_answer_len", max_answer_len, 1, max(self.max_length, _WINDOW_TOKENS))
        # Take more spans than top_k, because spans that widen to the same words will be merged.
        count = 2 * top_k + 10 if align_to_words else top_k
        results: list[Answer | list[Answer]] = []
        for passage, logits in zip(passages, self._logits_by_window(passages)):
            windows = [
                _SpanScores.from_logits(
                    rows, window.encoding, self._context_side, self.tokenizer.cls_token_id
                )
                for window, rows in zip(passage.windows, logits)
            ]
            best = [each for w in windows for each in w.best(count, max_answer_len, align_to_words)]
            answers = _merged(best, passage.text)
            if handle_impossible_answer or not answers:
                score = min(window.no_answer_score for window in windows)
                answers.append(Answer(score=score, start=0, end=0, answer=""))
            answers.sort(key=lambda answer: answer["score"], reverse=True)
            results.append(answers[0] if top_k == 1 else answers[:top_k])
        return results

    def _logits(self, batch: list[Tokens]) -> Any:
        import torch

        output = self.model(**self._pad(batch))
        return torch.stack([output.start_logits, output.end_logits], -1).float().cpu()


def _merged(spans: list[tuple[float, int, int]], context: str) -> list[Answer]:
    """Merge spans with the same text into one answer, whose score is the sum of theirs."""
    answers: dict[str, Answer] = {}
    for score, start, end in spans:
        text = context[start:end]
        answer = answers.setdefault(
            text.lower(), Answer(score=0, start=start, end=end, answer=text)
        )
        answer["score"] += score
    return list(answers.values())


@dataclass(frozen=True)
class _SpanScores:
    """The candidate answers in one window of a context."""

    encoding: Any
    side: int
    """The index of the context among the two tokenised texts: 0 or 1."""
    positions: list[int]
    """The positions of the context's tokens in the window."""
    probabilities: Any
    """For each token of the window, the probabilities that it starts and ends the answer."""

    @classmethod
    def from_logits(
        cls, logits: Any, encoding: Any, side: int, cls_token_id: int | None
    ) -> _SpanScores:
        import torch

        in_context = torch.tensor([each == side for each in encoding.sequence_ids])
        # A model points at its classification token to say that there is no answer.
        allowed = in_context | torch.tensor([each == cls_token_id for each in encoding.ids])
        probabilities = logits.masked_fill(~allowed[:, None], -10_000).softmax(0)
        return cls(encoding, side, in_context.nonzero()[:, 0].tolist(), probabilities)

    @property
    def no_answer_score(self) -> float:
        return float(self.probabilities[0].prod())

    def best(self, count: int, max_tokens: int, whole_words: bool) -> list[tuple[float, int, int]]:
        """Return the score, start and end of the best spans, in characters and best first."""
        starts, ends = self.probabilities[self.positions].unbind(1)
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
