"""The handler for SimpleTransformers' `NERModel`, which tags named entities."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from surehand.core.errors import InvalidInput
from surehand.models.base import read_json
from surehand.models.catalog import ARGS_FILE
from surehand.models.huggingface.text import Tokens
from surehand.models.simple_transformers.wrapper import WrappedEncoder

Entity = dict[str, Any]


class _Word(NamedTuple):
    text: str
    start: int | None
    end: int | None


@dataclass(frozen=True)
class Sentence:
    tokens: Tokens
    words: list[_Word]
    positions: list[int]
    """For each word that fits, the position of its first token, which carries the word's tag."""


class SimpleNER(WrappedEncoder):
    """Tags each word of a text, split on spaces, or of a list of words.

    Answers with a list of `{"entity", "score", "index", "word", "start", "end"}`. The
    `aggregation_strategy` "simple" joins the words of one entity, under `entity_group`.
    """

    examples: Sequence[Any] = ("Ada Lovelace was born in London",)
    _wrapper_class = "ner.NERModel"
    _head = "ForTokenClassification"

    def _build(self, cls: Any, model_dir: Path, model_type: str, args: dict[str, Any]) -> Any:
        if not read_json(model_dir / ARGS_FILE).get("labels_list"):
            # Without a saved list, the wrapper would assume the CoNLL tags in its own order.
            names = read_json(model_dir / "config.json").get("id2label", {})
            args = {"labels_list": [names[key] for key in sorted(names, key=int)], **args}
        return super()._build(cls, model_dir, model_type, args)

    def _adapt_to(self, wrapper: Any) -> None:
        super()._adapt_to(wrapper)
        doubled = import_module("simpletransformers.ner.ner_model").MODELS_WITH_EXTRA_SEP_TOKEN
        self._separators = 2 if wrapper.args.model_type in doubled else 1

    def preprocess(self, item: str | list[str]) -> Sentence:
        room = self.max_length - 1 - self._separators
        words = list(islice(_words(item), room))
        if not words:
            raise InvalidInput("the text is empty")
        pieces = self.tokenizer([self._clip(word.text) for word in words], add_special_tokens=False)
        ids: list[int] = []
        starts = []
        for piece in pieces["input_ids"]:
            starts.append(len(ids))
            ids += piece or [self.tokenizer.unk_token_id]
        tokens = self._framed(ids[:room], self._separators)
        first = tokens["attention_mask"].index(1) + (self.model.args.model_type != "xlnet")
        return Sentence(tokens, words, [first + start for start in starts if start < room])

    def cost(self, sentence: Sentence) -> int:  # type: ignore[override]
        return super().cost(sentence.tokens)

    def predict(self, batch: list[Sentence]) -> list[list[Entity]]:
        outputs = self._forward([[sentence.tokens] for sentence in batch])
        return [self._tag(sentence, logits) for sentence, (logits,) in zip(batch, outputs)]

    def postprocess(
        self,
        entities: list[Entity],
        aggregation_strategy: Literal["none", "simple"] = "none",
        ignore_labels: Sequence[str] = ("O",),
    ) -> list[Entity]:
        if aggregation_strategy == "none":
            return [each for each in entities if each["entity"] not in ignore_labels]
        groups = map(_joined, _runs(entities))
        return [each for each in groups if each["entity_group"] not in ignore_labels]

    def _tag(self, sentence: Sentence, logits: Any) -> list[Entity]:
        scores, tags = logits[sentence.positions].softmax(-1).max(-1)
        names = self.model.args.labels_list
        return [
            {"entity": str(names[tag]), "score": score, "index": index, "word": word.text}
            | {"start": word.start, "end": word.end}
            for index, (word, tag, score) in enumerate(
                zip(sentence.words, tags.tolist(), scores.tolist())
            )
        ]


def _words(item: str | list[str]) -> Iterator[_Word]:
    if isinstance(item, str):
        return (_Word(match[0], *match.span()) for match in re.finditer(r"\S+", item))
    return (_Word(word, None, None) for word in item)


def _entity_type(entity: Entity) -> str:
    return re.sub("^[BI]-", "", entity["entity"])


def _runs(entities: list[Entity]) -> list[list[Entity]]:
    """Group consecutive words that belong to the same entity."""
    runs: list[list[Entity]] = []
    for entity in entities:
        if (
            runs
            and _entity_type(runs[-1][0]) == _entity_type(entity)
            and not entity["entity"].startswith("B-")
        ):
            runs[-1].append(entity)
        else:
            runs.append([entity])
    return runs


def _joined(run: list[Entity]) -> Entity:
    return {
        "entity_group": _entity_type(run[0]),
        "score": fmean(entity["score"] for entity in run),
        "word": " ".join(entity["word"] for entity in run),
        "start": run[0]["start"],
        "end": run[-1]["end"],
    }
