"""The handler for SimpleTransformers' `QuestionAnsweringModel`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from math import inf
from pathlib import Path
from typing import Any, ClassVar

from surehand.core.errors import InvalidInput, SetupError
from surehand.models.huggingface.question_answerer import Answer, Question, check_answer_count
from surehand.models.huggingface.text import Tokens
from surehand.models.item_keys import check_keys
from surehand.models.simple_transformers.wrapper import WrappedEncoder, cost_of


@dataclass(frozen=True)
class SquadFeatures:
    """One question and its context, as SimpleTransformers' SQuAD code prepares them."""

    example: Any
    features: list[Any]
    windows: list[Tokens]


class SimpleQuestionAnswerer(WrappedEncoder):
    """Answers `{"question", "context"}` with `{"answer", "score", "start", "end"}`.

    The answer is "" where the model finds none. With `top_k` over 1, it is a list, the best first.
    """

    examples: Sequence[Any] = ({"question": "Who wrote it?", "context": "Ada wrote it in 1843."},)
    _wrapper_class = "question_answering.QuestionAnsweringModel"
    _head = "ForQuestionAnswering"
    _transformers5_stand_in = "QuestionAnswerer"
    _option_types: ClassVar[dict[str, type]] = {**WrappedEncoder._option_types, "max_windows": int}

    def _build(self, cls: Any, model_dir: Path, model_type: str, args: dict[str, Any]) -> Any:
        if model_type != "auto":
            # The wrapper needs a fast tokenizer, and loads one only for the type "auto".
            raise SetupError(
                f'QuestionAnsweringModel runs only the model type "auto", not "{model_type}". '
                "Serve this folder with surehand.QuestionAnswerer."
            )
        args = {**args, "use_multiprocessing_for_evaluation": False}
        return super()._build(cls, model_dir, model_type, args)

    def _adapt_to(self, wrapper: Any) -> None:
        super()._adapt_to(wrapper)
        self._squad = import_module(
            "simpletransformers.question_answering.question_answering_utils"
        )

    def preprocess(self, item: Question) -> SquadFeatures:
        check_keys(self, item, ("question", "context"))
        args, question = self.model.args, self._clip(item["question"])
        question_length = len(self.tokenizer.tokenize(question)[: args.max_query_length])
        room = (
            self.max_length - question_length - self.tokenizer.num_special_tokens_to_add(pair=True)
        )
        if room < 1:
            raise InvalidInput(f"the question leaves none of {self.max_length} tokens for context")
        if not question_length or not self._whole_ids(item["context"], min(room, args.doc_stride)):
            raise InvalidInput("the question and the context must each hold a word")
        # Prepare one question at a time, because the library merges questions whose ids are equal.
        paragraph = {"context": item["context"], "qas": [{"id": 0, "question": question}]}
        paragraphs = self._squad.build_examples([paragraph])
        _, (example,), features = self.model.load_and_cache_examples(
            paragraphs, evaluate=True, output_examples=True
        )
        names = self.tokenizer.model_input_names
        windows = [{name: getattr(each, name) for name in names} for each in features]
        for window in windows:
            self._check_ids(window["input_ids"])
        return SquadFeatures(example, features, windows)

    def cost(self, reading: SquadFeatures) -> int:  # type: ignore[override]
        return cost_of(reading.windows)

    def predict(self, batch: list[SquadFeatures]) -> list[list[Answer]]:
        outputs = self._forward([reading.windows for reading in batch])
        return [self._answers(reading, logits) for reading, logits in zip(batch, outputs)]

    def postprocess(self, answers: list[Answer], top_k: int = 1) -> Answer | list[Answer]:
        check_answer_count(top_k)
        return answers[0] if top_k == 1 else answers[:top_k]

    def _read(self, output: Any) -> Iterator[Any]:
        return zip(output.start_logits.tolist(), output.end_logits.tolist())

    def _answers(self, reading: SquadFeatures, logits: list[Any]) -> list[Answer]:
        args = self.model.args
        results = [
            self._squad.RawResult(feature.unique_id, *pair)
            for feature, pair in zip(reading.features, logits)
        ]
        (best,) = self._squad.get_best_predictions(
            [reading.example],
            reading.features,
            results,
            args.n_best_size,
            args.max_answer_length,
            do_lower_case=False,
            verbose_logging=False,
            version_2_with_negative=True,
            null_score_diff_threshold=0,
        )
        spans = _AnswerLocator(reading, logits)
        located = map(spans.locate, best["answer"], best["probability"])
        return [answer for answer in located if answer]


class _AnswerLocator:
    """Finds an answer's offsets in the context, since the library returns only its words."""

    def __init__(self, reading: SquadFeatures, logits: list[Any]) -> None:
        self._example = reading.example
        self._starts: dict[int, float] = defaultdict(lambda: -inf)
        self._ends: dict[int, float] = defaultdict(lambda: -inf)
        for feature, (starts, ends) in zip(reading.features, logits):
            for token, word in feature.token_to_orig_map.items():
                self._starts[word] = max(self._starts[word], starts[token])
                self._ends[word] = max(self._ends[word], ends[token])

    def locate(self, words: str, score: float) -> Answer | None:
        """Return the answer at the occurrence of `words` that the model scores highest."""
        if not words:
            return Answer(answer="", score=score, start=0, end=0)
        pattern = r"\s+".join(map(re.escape, words.split()))
        found = re.finditer(f"(?=({pattern}))", self._example.context_text)
        span = max((match.span(1) for match in found), key=self._rating, default=None)
        if not span:
            return None  # When the library has no span, it invents the answer "empty".
        return Answer(answer=words, score=score, start=span[0], end=span[1])

    def _rating(self, span: tuple[int, int]) -> float:
        word_at = self._example.char_to_word_offset
        return self._starts[word_at[span[0]]] + self._ends[word_at[span[1] - 1]]
