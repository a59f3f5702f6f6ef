"""The handlers for SimpleTransformers' two classification wrappers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, ClassVar, Union

from surehand.core.errors import InvalidInput, SetupError, quote
from surehand.models.base import check_range
from surehand.models.huggingface.classifiers import Label, check_label_count
from surehand.models.huggingface.prefetching import PrefetchingModel
from surehand.models.huggingface.text import Tokens
from surehand.models.item_keys import check_spelling
from surehand.models.simple_transformers.wrapper import WrappedEncoder, cost_of

Item = Union[str, tuple[str, str], dict[str, Any]]
Ranking = list[tuple[int, float]]
"""Each label's index and score, with the predicted label first."""

_RECORD_OPTIONS: dict[str, type] = {"text_fields": list, "text_pair_fields": list}

_DEFAULT_PAIRS = (("text", "text_pair"), ("text_a", "text_b"))
_DEFAULT_NAMES = ("text", "main", "content", "body", "sentence")
_MAX_NAMES_SHOWN = 8


class _Classifier(PrefetchingModel, WrappedEncoder):
    examples: Sequence[Any] = ("Markets closed higher on Friday.",)
    _option_types: ClassVar[dict[str, type]] = {
        **WrappedEncoder._option_types,
        **_RECORD_OPTIONS,
        "labels": list,
        "max_windows": int,
    }

    def _adapt_to(self, wrapper: Any) -> None:
        self._is_regression = getattr(wrapper.args, "regression", False)
        super()._adapt_to(wrapper)
        self._records = _RecordReader(self.options)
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
            # SimpleTransformers drops these too when its pool is off.
            tokens.pop("token_type_ids", None)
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
        """Return a tensor for each item, with a row of logits for each of its windows."""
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

    A label applies if its score is at least `threshold`. The default is the model's saved
    threshold, which may differ by label.
    """

    _wrapper_class = "classification.MultiLabelClassificationModel"
    _head = "ForMultiLabelSequenceClassification"

    def predict(self, batch: list[list[Tokens]]) -> list[list[float]]:
        return [logits.sigmoid().amax(0).tolist() for logits in self._logits(batch)]

    def postprocess(
        self, scores: list[float], threshold: float | None = None, top_k: int | None = None
    ) -> list[Label]:
        minimum = (
            self.model.args.threshold
            if threshold is None
            else check_range("threshold", threshold, 0, 1)
        )
        minimums = minimum if isinstance(minimum, list) else [minimum] * len(scores)
        applying = [
            (index, score) for index, score in enumerate(scores) if score >= minimums[index]
        ]
        return self._named(sorted(applying, key=lambda label: -label[1]), top_k)


def _label_names(wrapper: Any, given: list[Any] | None) -> list[str]:
    """Return the names in the `labels` option, or else those that the wrapper's `predict` uses."""
    count, args = wrapper.num_labels, wrapper.args
    if given is not None and len(given) != count:
        raise SetupError(f"handler: labels has {len(given)} names, and the model has {count}.")
    names = dict(enumerate(given or args.labels_list))
    if given is None:
        names.update({index: label for label, index in args.labels_map.items()})
    return [str(names.get(index, index)) for index in range(count)]


class _RecordReader:
    """Finds the text, or pair of texts, in a record. It refuses a record that is ambiguous."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        for option in _RECORD_OPTIONS.keys() & options.keys():
            if not options[option] or not all(isinstance(name, str) for name in options[option]):
                raise SetupError(f"handler: {option} must list one or more field names.")
        if "text_pair_fields" in options and "text_fields" not in options:
            raise SetupError("handler: text_pair_fields needs text_fields too.")
        self._named = [options[option] for option in _RECORD_OPTIONS if option in options]

    def texts(self, record: Mapping[str, Any]) -> list[str]:
        groups = self._named or [[name] for name in _default_fields(record)]
        return [" ".join(_field(record, name) for name in names) for names in groups]


def _default_fields(record: Mapping[str, Any]) -> list[str]:
    for pair in _DEFAULT_PAIRS:
        if all(name in record for name in pair):
            return list(pair)
    check_spelling(record, ("text_pair",))
    names = [name for name in _DEFAULT_NAMES if name in record]
    names = names or (list(record) if len(record) == 1 else [])
    if len(names) == 1:
        return names
    shown = ", ".join(map(quote, list(record)[:_MAX_NAMES_SHOWN])) or "none"
    raise InvalidInput(
        f"cannot tell which field is the text (the record has {shown}). Send the text alone, "
        "or name its field in the text_fields option"
    )


def _field(record: Mapping[str, Any], name: str) -> str:
    if name not in record:
        raise InvalidInput(f"the key {quote(name)} is missing")
    value = record[name]
    if not isinstance(value, str):
        raise InvalidInput(f"the value of {quote(name)} must be text")
    return value
