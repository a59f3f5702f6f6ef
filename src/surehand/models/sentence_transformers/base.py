"""The base class that loads a sentence-transformers model, and runs it on shared tokens."""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from surehand.core.acceleration.plan import after_load, current_plan
from surehand.core.engine.stepper import usage_of
from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.core.pieces import Usage
from surehand.models.base import require
from surehand.models.huggingface.positions import token_limit, within_positions
from surehand.models.huggingface.prefetching import PrefetchingModel
from surehand.models.huggingface.pretrained import check_tokenizer, first_device, loading
from surehand.models.huggingface.text import (
    EncoderModel,
    Tokens,
    input_usage,
    probe_padding_in_float32,
)

_LENGTH_IF_UNLIMITED = 8192
_SAMPLE_TEXTS = ["A warm, sharp and very funny film.", "The parcel never came. Who do I ask?"]
# The library takes the first of these saved prompts, if a task comes without one.
_PROMPTS_OF_TASK = {"query": ("query",), "document": ("document", "passage", "corpus")}


class Prompting(NamedTuple):
    """The parameters that decide what the library puts around a text."""

    task: str | None = None
    prompt: str | None = None
    prompt_name: str | None = None


class Tokenized:
    """An item that keeps the tokens from `cost`, so that `predict` need not tokenise it again."""

    tokens: Tokens
    prompting: Prompting
    """How `predict` read it, for counting its tokens afterwards."""


class TokenizedText(Tokenized, str): ...


class TokenizedPair(Tokenized, tuple[str, str]): ...


class SentenceModel(PrefetchingModel, EncoderModel):
    """Runs the model on the tokens from `cost`, where they equal the library's own.

    With a prompt or a template, the library tokenises the text itself, and those tokens serve only
    as the cost.
    """

    _class_name: ClassVar[str]

    def load(self, model_dir: Path, device: str) -> Any:
        with loading(self, model_dir, device, is_probed=True) as folder:
            library = require("sentence_transformers", "sentence-transformers")
            first = device if self._overrides("load") else first_device(folder, is_probed=True)
            model = getattr(library, self._class_name)(str(folder), device=first, **self._source)
        if {"image", "audio", "video"}.intersection(getattr(model, "modalities", ())):
            raise SetupError(
                f"{model_dir} takes more than text, so sentence-transformers would open any text "
                "that looks like a path or a URL. Write a handler for it (surehand new NAME)."
            )
        self.tokenizer = _tokenizer_of(model, model_dir)
        for module in model.modules():
            if hasattr(module, "auto_model"):
                module.max_seq_length = within_positions(module.auto_model, module.max_seq_length)
        limit = model.max_seq_length or float("inf")
        self.max_length = int(limit) if limit < 10**9 else _LENGTH_IF_UNLIMITED
        if "max_length" in self.options:
            self._set_max_length(model, self.options["max_length"])
        network = model.transformers_model
        if network is not None and _is_encoder(model):
            from surehand.core.acceleration.encoders import keep_to_one_thread

            after_load(partial(probe_padding_in_float32, self, model))
            self._speed_up(network)
            after_load(partial(keep_to_one_thread, filter(_is_pooling_or_dense, model)))
            if current_plan().settings.precision != "native":
                for module in list(model)[1:]:  # The encoder gives float32 in every precision.
                    module.float()
        else:
            from surehand.core.acceleration.precision import apply_precision

            probe_padding_in_float32(self, model)
            self.model = model  # The probe runs it.
            apply_precision(model, probe=lambda: [self._probe(_SAMPLE_TEXTS)])
        return model

    def _count(self, item: Any, prompt: str | None, first: str, *others: str) -> int:
        """Count an item's tokens, and keep them on the item for `predict`."""
        tokens = self._tokenize((prompt or "") + first, *others)
        # Outside a batch, a tokenizer ignores an empty second text, so those tokens would differ
        # from the library's.
        if isinstance(item, Tokenized) and all(others):
            item.tokens = tokens
        return len(tokens["input_ids"])

    def _features(self, items: list[Any], *choices: str | None) -> dict[str, Any] | None:
        """Build the model's input from the kept tokens, or return None if they cannot be used."""
        if _keeps_usable_tokens(self, items, choices):
            return self._pad([item.tokens for item in items])
        return None

    @cached_property
    def _tokenizes_alike(self) -> bool:
        """Whether this class tokenises and pads sample texts exactly as the library does."""
        if self.model.transformers_model is None or not _is_plain_encoder(self.model):
            return False
        texts = [" A Good FILM,  café\n", "It was long. " * self.max_length]
        items = self._as_items(texts)
        expected = self.model.preprocess(items)
        parts = [[item] if isinstance(item, str) else item for item in items]
        actual = self._pad([self._tokenize(*each) for each in parts])
        lists = [
            {name: each.tolist() for name, each in features.items() if name != "modality"}
            for features in (expected, actual)
            if all(hasattr(each, "tolist") or each == "text" for each in features.values())
        ]
        return len(lists) == 2 and lists[0] == lists[1] and self._pads_safely

    def _as_items(self, texts: list[str]) -> list[Any]:
        return texts

    def _set_max_length(self, model: Any, wanted: int) -> None:
        if model.transformers_model is None:
            raise SetupError("handler: this model reads whole texts, so it takes no max_length.")
        self.max_length = token_limit(model.transformers_model, self.tokenizer, wanted)
        model.max_seq_length = self.max_length

    def _prompt(self, prompt: str | None, prompt_name: str | None) -> dict[str, str | None]:
        prompts = self.model.prompts
        if prompt is not None and prompt_name is not None:
            raise InvalidInput("give prompt or prompt_name, not both")
        if prompt_name is not None and prompt_name not in prompts:
            hint = suggest(prompt_name, prompts)
            raise InvalidInput(f"unknown prompt_name {quote(prompt_name)}. {hint}")
        return {"prompt": prompt and self._clip(prompt), "prompt_name": prompt_name}

    def _run(self, method: Any, items: list[Any], **arguments: Any) -> list[Any]:
        size = len(items) if len(items) == 1 or self._pads_safely else 1
        return list(method(items, batch_size=size, show_progress_bar=False, **arguments))

    @cached_property
    def _pads_safely(self) -> bool:
        from surehand.core.acceleration.padding import padding_is_safe

        return padding_is_safe(self._probe, next(self.model.parameters()).dtype)

    def _probe(self, texts: list[str]) -> Any:
        """Return the model's raw output for each text, for the padding test."""
        raise NotImplementedError


def note_prompting(items: list[Any], prompting: Prompting) -> None:
    for item in items:
        if isinstance(item, Tokenized):
            item.prompting = prompting


@usage_of.register(SentenceModel)
def _tokens_read(handler: SentenceModel, item: Any, answer: Any) -> Usage | None:
    """A subclass's hooks may give the model another text than this item, and it has no count."""
    if not hasattr(item, "prompting"):
        return None
    if _keeps_usable_tokens(handler, [item], item.prompting):
        return input_usage(handler, len(item.tokens["input_ids"]))
    model, (task, prompt, name) = handler.model, item.prompting
    if prompt is None:
        names = (name, *_PROMPTS_OF_TASK.get(task, ()), model.default_prompt_name)
        prompt = next((model.prompts[each] for each in names if each in model.prompts), None)
    features = model.preprocess([item], prompt=prompt and handler._clip(prompt), task=task)
    if "attention_mask" in features:
        return input_usage(handler, int(features["attention_mask"].sum()))
    return input_usage(handler, features["input_ids"].numel()) if "input_ids" in features else None


def _keeps_usable_tokens(
    handler: SentenceModel, items: list[Any], choices: tuple[str | None, ...]
) -> bool:
    is_usual = all(each is None for each in (handler.model.default_prompt_name, *choices))
    return is_usual and all(hasattr(each, "tokens") for each in items) and handler._tokenizes_alike


def _is_plain_encoder(model: Any) -> bool:
    """Return whether the model is a single text encoder, with no chat template or router."""
    return _is_encoder(model) and list(model.modalities) == ["text"]


def _is_encoder(model: Any) -> bool:
    task = getattr(model[0], "transformer_task", None)
    return task in ("feature-extraction", "sequence-classification") and not _is_seq2seq(model)


def _is_pooling_or_dense(module: Any) -> bool:
    """A layer whose `forward` has been replaced does not count, so that it keeps that one."""
    return type(module).__name__ in ("Pooling", "Dense") and "forward" not in vars(module)


def _is_seq2seq(model: Any) -> bool:
    return bool(getattr(model.transformers_model.config, "is_encoder_decoder", False))


def _tokenizer_of(model: Any, model_dir: Path) -> Any:
    tokenizer = model.tokenizer
    if hasattr(tokenizer, "encode_batch"):  # Static embeddings keep a bare `tokenizers.Tokenizer`.
        from transformers import PreTrainedTokenizerFast

        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    if not callable(tokenizer):
        raise SetupError(f"{model_dir} has no Hugging Face tokenizer, which this handler needs.")
    check_tokenizer(tokenizer, model_dir)
    return tokenizer
