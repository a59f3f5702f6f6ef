"""Text classification with SimpleTransformers' two classification wrappers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from typing import Any, ClassVar, Union

from surehand.core.errors import InvalidInput, SetupError
from surehand.models.huggingface.labels import Label, check_label_count
from surehand.models.huggingface.limits import within
from surehand.models.huggingface.text import Tokens
from surehand.models.simple_transformers import records
from surehand.models.simple_transformers.encoder import WrappedEncoder, cost_of

Item = Union[str, tuple[str, str], dict[str, Any]]
Ranking = list[tuple[int, float]]
"""Each label's index and score, the answer first."""


class _Classifier(WrappedEncoder):
    examples: Sequence[Any] = ("Markets closed higher on Friday.",)
    _option_types: ClassVar[dict[str, type]] = {
        **WrappedEncoder._option_types,
        **records.OPTION_TYPES,
        "labels": list,
        "max_windows": int,
    }

    def _adapt_to(self, wrapper: Any) -> None:
        self._is_regression = getattr(wrapper.args, "regression", False)
        super()._adapt_to(wrapper)
        self._records = records.RecordReader(self.options)
        self._labels = _label_names(wrapper, self.options.get("labels"))

    def preprocess(self, item: Item) -> list[Tokens]:
        if isinstance(item, dict):
            texts = self._records.texts(item)
        else:
            texts = [item] if isinstance(item, str) else list(item)
        if self.model.args.sliding_window:
            if len(texts) > 1:
                raise InvalidInput("a model with a sliding window takes one text, not a pair")
            return self._windows(texts[0])
        tokens = self._tokenize(*texts)
        if not self.model.args.use_multiprocessing_for_evaluation:
            tokens.pop("token_type_ids", None)  # As the library does with its pool off.
        return [self._filled(tokens)]

    def cost(self, windows: list[Tokens]) -> int:  # type: ignore[override]
        return cost_of(windows)

    def _windows(self, text: str) -> list[Tokens]:
        library = import_module("simpletransformers.classification.classification_model")
        args = self.model.args
        if args.model_type in library.MODELS_WITH_ADD_PREFIX_SPACE and not text.startswith(" "):
            text = " " + text
        size = self.max_length - (
            3 if args.model_type in library.MODELS_WITH_EXTRA_SEP_TOKEN else 2
        )
        step = int(self.max_length * args.stride if args.stride < 1 else args.stride)
        ids = self._whole_ids(text, step)
        starts = range(0, len(ids), step) if len(ids) > size else [0]
        return [self._framed(ids[start : start + size]) for start in starts]

    def _logits(self, batch: list[list[Tokens]]) -> list[Any]:
        """For each item, a row for each window."""
        import torch

        return [torch.stack(rows) for rows in self._forward(batch)]

    def _named(self, ranking: Ranking, top_k: int | None) -> list[Label]:
        check_label_count(top_k)
        return [Label(label=self._labels[index], score=score) for index, score in ranking[:top_k]]


class SimpleClassifier(_Classifier):
    """A `ClassificationModel`. Answers `{"label": "1", "score": 0.99}`, or a list with `top_k`.

    An item is a text, a pair of texts or a record. A regression's value is its `score`.
    """

    _wrapper_class = "classification.ClassificationModel"
    _head = "ForSequenceClassification"

    def _decides(self, network: Any) -> str | None:
        return None if self._is_regression else "best"

    def predict(self, batch: list[list[Tokens]]) -> list[Ranking]:
        return [self._rank(logits) for logits in self._logits(batch)]

    def postprocess(self, ranking: Ranking, top_k: int | None = 0) -> Label | list[Label]:
        return self._named(ranking, 1)[0] if top_k == 0 else self._named(ranking, top_k)

    def _rank(self, logits: Any) -> Ranking:
        if self.model.args.regression:
            return list(enumerate(logits.mean(0).tolist()))
        scores = logits.softmax(-1) if logits.shape[-1] > 1 else logits.sigmoid()
        votes = Counter(logits.argmax(-1).tolist()).most_common(2)
        is_tie = len(votes) == 2 and votes[0][1] == votes[1][1]
        winner = self.model.args.tie_value if is_tie else votes[0][0]
        ranking = enumerate(scores.mean(0).tolist())
        return sorted(ranking, key=lambda label: (label[0] != winner, -label[1]))


class SimpleMultiLabel(_Classifier):
    """A `MultiLabelClassificationModel`. Answers with the labels that apply, the best first.

    A label applies from `threshold` up: by default the model's own, which may differ by label.
    """

    _wrapper_class = "classification.MultiLabelClassificationModel"
    _head = "ForMultiLabelSequenceClassification"

    def predict(self, batch: list[list[Tokens]]) -> list[list[float]]:
        return [logits.sigmoid().amax(0).tolist() for logits in self._logits(batch)]

    def postprocess(
        self, scores: list[float], threshold: float | None = None, top_k: int | None = None
    ) -> list[Label]:
        least = (
            self.model.args.threshold if threshold is None else within("threshold", threshold, 0, 1)
        )
        leasts = least if isinstance(least, list) else [least] * len(scores)
        applying = [(index, score) for index, score in enumerate(scores) if score >= leasts[index]]
        return self._named(sorted(applying, key=lambda label: -label[1]), top_k)


def _label_names(wrapper: Any, given: list[Any] | None) -> list[str]:
    """What the wrapper's `predict` would call each output, unless they are given."""
    count, args = wrapper.num_labels, wrapper.args
    if given is not None and len(given) != count:
        raise SetupError(f"handler: labels has {len(given)} names, and the model has {count}.")
    names = dict(enumerate(given or args.labels_list))
    if given is None:
        names.update({index: label for label, index in args.labels_map.items()})
    return [str(names.get(index, index)) for index in range(count)]
