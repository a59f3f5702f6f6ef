"""Embedding and reranking with sentence-transformers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from surehand.core.errors import InvalidInput, SetupError, quote, suggest
from surehand.models.base import CatalogEntry, read_json, require
from surehand.models.huggingface.labels import Activation
from surehand.models.huggingface.limits import token_limit
from surehand.models.huggingface.pretrained import check_tokenizer
from surehand.models.huggingface.text import EncoderModel, Tokens
from surehand.models.huggingface.text_classifier import TextPair

_EXTRA = "sentence-transformers"
EMBEDDER = CatalogEntry("Embedder", ("sentence_transformers",), _EXTRA)
RERANKER = CatalogEntry("Reranker", ("sentence_transformers",), _EXTRA)
ENTRIES = (EMBEDDER, RERANKER)

_BY_MODEL_TYPE = {"SentenceTransformer": EMBEDDER, "CrossEncoder": RERANKER}
_SCORING_HEADS = ("ForSequenceClassification", "ForCausalLM")
_LENGTH_IF_UNLIMITED = 8192
_PROBES = ["a good film", "the film was not good, but it was long. " * 3]


def recognise(folder: Path) -> CatalogEntry | None:
    if (folder / "modules.json").is_file():
        saved = read_json(folder / "config_sentence_transformers.json")
        return _BY_MODEL_TYPE.get(saved.get("model_type", "SentenceTransformer"))
    # Older cross-encoders are transformers classifiers with a note of their activation.
    config = read_json(folder / "config.json")
    is_marked = "sbert_ce_default_activation_function" in config or "activation_fn" in (
        config.get("sentence_transformers") or {}
    )
    return RERANKER if is_marked else None


class _Text(str):
    """It keeps the tokens that `cost` counted, so that `predict` need not make them again."""

    tokens: Tokens


class _Pair(tuple[str, str]):
    tokens: Tokens


class _SentenceModel(EncoderModel):
    """With a prompt or a template the library tokenises for itself, and tokens here are cost."""

    _class_name: ClassVar[str]

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        self._check_no_code(model_dir)
        cls = getattr(require("sentence_transformers", _EXTRA), self._class_name)
        model = cls(str(model_dir), device=device, **self._source)
        if {"image", "audio", "video"}.intersection(getattr(model, "modalities", ())):
            raise SetupError(
                f"{model_dir} takes more than text, so sentence-transformers would open any text "
                "that looks like a path or a URL. Write a handler for it (surehand new NAME)."
            )
        self.tokenizer = _tokenizer_of(model, model_dir)
        limit = model.max_seq_length or float("inf")
        self.max_length = int(limit) if limit < 10**9 else _LENGTH_IF_UNLIMITED
        if "max_length" in self.options:
            self._set_max_length(model, self.options["max_length"])
        self._suit_chunks_to(device)
        network = model.transformers_model
        if network is not None and _is_plain(model):
            self._speed_up(network)
        return model

    def _count(self, item: Any, prompt: str | None, first: str, *others: str) -> int:
        tokens = self._tokenize((prompt or "") + first, *others)
        # Outside a batch, a tokenizer takes an empty second text for none.
        if isinstance(item, (_Text, _Pair)) and all(others):
            item.tokens = tokens
        return len(tokens["input_ids"])

    def _features(self, items: list[Any], *choices: str | None) -> dict[str, Any] | None:
        """The library's input from the tokens at hand, if those are what it would make."""
        is_usual = all(each is None for each in (self.model.default_prompt_name, *choices))
        if is_usual and all(hasattr(item, "tokens") for item in items) and self._tokenizes_alike:
            return self._pad([item.tokens for item in items])
        return None

    @cached_property
    def _tokenizes_alike(self) -> bool:
        if self.model.transformers_model is None or not _is_plain(self.model):
            return False
        texts = [" A Good FILM,  café\n", "It was long. " * self.max_length]
        items = self._as_items(texts)
        own = self.model.preprocess(items)
        parts = [[item] if isinstance(item, str) else item for item in items]
        ours = self._pad([self._tokenize(*each) for each in parts])
        lists = [
            {name: each.tolist() for name, each in features.items() if name != "modality"}
            for features in (own, ours)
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
        """Tried, since padding on the left or a convolution makes an answer depend on others."""
        import torch

        from surehand.core.acceleration.encoders import exactly

        with exactly(self.model.transformers_model):
            alone, padded = (self._probe(texts)[0] for texts in (_PROBES[:1], _PROBES))
        rounding = max(1e-4, 8 * torch.finfo(next(self.model.parameters()).dtype).eps)
        return bool(abs(padded - alone).max() <= rounding * max(1, abs(alone).max()))

    def _probe(self, texts: list[str]) -> Any:
        raise NotImplementedError


def _is_plain(model: Any) -> bool:
    """One encoder of text, and no chat template or routes."""
    task = getattr(model[0], "transformer_task", None)
    is_encoder = task in ("feature-extraction", "sequence-classification")
    return is_encoder and list(model.modalities) == ["text"] and not _is_seq2seq(model)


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


class Embedder(_SentenceModel):
    """An item is a text, and its answer is the vector that `encode` gives."""

    examples: Sequence[Any] = ("A warm, sharp and very funny film.",)
    _class_name = "SentenceTransformer"

    def preprocess(self, text: str) -> str:
        return _Text(self._clip(text))

    def cost(self, text: Any, prompt: str | None = None) -> int:
        return self._count(text, prompt, text)

    def predict(
        self,
        texts: list[str],
        task: Literal["query", "document"] | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> list[Any]:
        if truncate_dim is not None and truncate_dim < 1:
            raise InvalidInput(f"truncate_dim must be 1 or more, not {truncate_dim}")
        if features := self._features(texts, task, prompt, prompt_name):
            from torch.nn.functional import normalize

            vectors = self.model(features)["sentence_embedding"]
            vectors = vectors[:, : truncate_dim or self.model.truncate_dim]
            vectors = normalize(vectors) if normalize_embeddings else vectors
            return list(vectors.float().cpu().numpy())
        return self._run(
            getattr(self.model, f"encode_{task}" if task else "encode"),
            texts,
            normalize_embeddings=normalize_embeddings,
            truncate_dim=truncate_dim,
            **self._prompt(prompt, prompt_name),
        )

    def _probe(self, texts: list[str]) -> Any:
        return self.model.encode(texts, show_progress_bar=False)


class Reranker(_SentenceModel):
    """An item is a query and a document, or a document alone if `query` is a parameter.

    Its answer is the score that `CrossEncoder.predict` gives, or a list with several labels.
    """

    examples: Sequence[Any] = (["Is the film funny?", "A warm, sharp and very funny film."],)
    _class_name = "CrossEncoder"

    def load(self, model_dir: Path, device: str) -> Any:
        architecture = (read_json(model_dir / "config.json").get("architectures") or [""])[0]
        if recognise(model_dir) is not RERANKER and not architecture.endswith(_SCORING_HEADS):
            raise SetupError(f"{model_dir} is not a cross-encoder, so its scores would be random.")
        return super().load(model_dir, device)

    def preprocess(
        self, item: tuple[str, str] | TextPair | str, query: str | None = None
    ) -> tuple[str, str]:
        if isinstance(item, str) and query is not None:
            first, second = query, item
        elif isinstance(item, str) or query is not None:
            raise InvalidInput("send [query, document], or documents with query as a parameter")
        else:
            first, second = (item["text"], item["text_pair"]) if isinstance(item, dict) else item
        return _Pair((self._clip(first), self._clip(second)))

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

        # Logits, because a sigmoid that is nearly 0 or 1 would hide a difference.
        pairs = self._as_items(texts)
        return self.model.predict(pairs, activation_fn=nn.Identity(), show_progress_bar=False)
