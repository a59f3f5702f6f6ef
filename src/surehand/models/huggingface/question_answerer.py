"""Extractive question answering with a transformers model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from surehand.core.errors import InvalidInput, SetupError
from surehand.models.huggingface.limits import count_tokens, within
from surehand.models.huggingface.spans import Spans
from surehand.models.huggingface.text import Tokens
from surehand.models.huggingface.windows import Passage, WindowedModel

# What these models are usually trained with.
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
    within("top_k", top_k, 1, _MAX_ANSWERS)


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

    def preprocess(self, item: Question, doc_stride: int | None = None) -> Passage:
        question, context = item["question"], item["context"]
        if not question.strip() or not context.strip():
            raise InvalidInput(f"the {'context' if question.strip() else 'question'} is empty")
        room = self.max_length - self.tokenizer.num_special_tokens_to_add(pair=True)
        if doc_stride is None:
            doc_stride = min(self.max_length // 2, _OVERLAP_TOKENS)
        within("doc_stride", doc_stride, 0, room - 2)
        # Each window must reach past its overlap with the one before.
        room -= count_tokens(self.tokenizer, question, room - doc_stride - 1, "question")
        self._check_fits(context, room, doc_stride, "context")
        texts = (question, context) if self._context_side else (context, question)
        truncation = "only_second" if self._context_side else "only_first"
        return Passage(context, self._windows(*texts, truncation=truncation, overlap=doc_stride))

    def predict(
        self,
        passages: list[Passage],
        top_k: int = 1,
        max_answer_len: int = 15,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> list[Answer | list[Answer]]:
        check_answer_count(top_k)
        within("max_answer_len", max_answer_len, 1, max(self.max_length, _WINDOW_TOKENS))
        # Spans that widen to the same words will merge, so more are taken than were asked for.
        count = 2 * top_k + 10 if align_to_words else top_k
        results: list[Answer | list[Answer]] = []
        for passage, logits in zip(passages, self._logits_by_window(passages)):
            windows = [
                Spans.from_logits(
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
    """Spans that read the same are one answer, with the sum of their scores."""
    answers: dict[str, Answer] = {}
    for score, start, end in spans:
        text = context[start:end]
        answer = answers.setdefault(
            text.lower(), Answer(score=0, start=start, end=end, answer=text)
        )
        answer["score"] += score
    return list(answers.values())
