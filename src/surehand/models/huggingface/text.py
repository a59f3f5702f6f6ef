"""What the ready-made handlers for transformers' text models share."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from surehand.errors import InvalidInput, SetupError
from surehand.models.base import ReadyMade, require

Tokens = dict[str, list[int]]

# On a CPU, small chunks stay in cache and pad little. A GPU needs large ones to be busy.
_CPU_TOKEN_BUDGET = 512
_GPU_TOKEN_BUDGET = 16_384
_GPU_BATCH_SIZE = 256
# Text past this many characters for each token cannot reach the model, so it is not tokenised.
_CHARACTERS_PER_TOKEN = 200


class TextModel(ReadyMade):
    """Tokenises each text once, counts its tokens as its cost, and pads only within a chunk."""

    _auto_class: ClassVar[str]
    _option_types: ClassVar[dict[str, type]] = {"max_length": int, "trust_remote_code": bool}

    def load(self, model_dir: Path, device: str) -> Any:
        self._check_options()
        transformers = require("transformers", extra="transformers")
        trusted = self.options.get("trust_remote_code", False)
        source = {"local_files_only": True, "trust_remote_code": trusted}
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir, **source)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            # transformers 5 makes an empty tokenizer, which reads every word as unknown.
            raise SetupError(
                f"{model_dir} has no tokenizer. Add it with tokenizer.save_pretrained."
            )
        model = load_weights(getattr(transformers, self._auto_class), model_dir, **source)
        self.max_length = _max_length(model, self.tokenizer, self.options.get("max_length"))
        self._suit_chunks_to(device)
        return model

    def _suit_chunks_to(self, device: str) -> None:
        """Only where a subclass has not chosen for itself."""
        if self.max_batch_cost is None:
            self.max_batch_cost = _CPU_TOKEN_BUDGET if device == "cpu" else _GPU_TOKEN_BUDGET
        if device != "cpu" and not self._overrides("max_batch_size"):
            self.max_batch_size = _GPU_BATCH_SIZE

    def cost(self, tokens: Tokens) -> int:
        return len(tokens["input_ids"])

    def _clip(self, text: str) -> str:
        limit = self.max_length * _CHARACTERS_PER_TOKEN
        text = text[-limit:] if self.tokenizer.truncation_side == "left" else text[:limit]
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInput(f"character {error.start} is half of a surrogate pair") from None
        return text

    def _tokenize(self, *texts: str) -> Tokens:
        clipped = map(self._clip, texts)
        tokens = dict(self.tokenizer(*clipped, truncation=True, max_length=self.max_length))
        if not tokens["input_ids"]:
            raise InvalidInput("the text is empty, and this model needs at least one token")
        return tokens

    def _pad(self, batch: list[Tokens]) -> dict[str, Any]:
        """On the right, where padding moves no token's position."""
        import torch

        longest = max(len(tokens["input_ids"]) for tokens in batch)
        fill = {"input_ids": self._pad_token_id() or 0}
        return {
            name: torch.tensor(
                [each[name] + [fill.get(name, 0)] * (longest - len(each[name])) for each in batch],
                device=self.device,
            )
            for name in batch[0]
        }

    def _pad_token_id(self) -> int | None:
        token_id: int | None = getattr(self.model.config, "pad_token_id", None)
        return token_id


def load_weights(auto_class: Any, model_dir: Path, **source: Any) -> Any:
    """The model, unless transformers had to fill part of it with random numbers."""
    model, loading = auto_class.from_pretrained(model_dir, output_loading_info=True, **source)
    if loading["missing_keys"]:
        raise SetupError(
            f"{model_dir} has no weights for {min(loading['missing_keys'])}, so the answers would "
            f"be random. Use a model that was trained as {type(model).__name__}."
        )
    return model


def _max_length(model: Any, tokenizer: Any, wanted: int | None) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:
        positions -= getattr(table, "padding_idx", 0) + 1  # RoBERTa counts from after that index.
    # A tokenizer with no limit says 1e30, and a model with none says -1.
    known = [limit for limit in (tokenizer.model_max_length, positions) if 0 < limit < 10**9]
    if wanted is None:
        return int(min(known, default=512))
    if wanted <= tokenizer.num_special_tokens_to_add(pair=True) or 0 < positions < wanted:
        most = f" and at most {positions}" if positions > 0 else ""
        raise SetupError(f"handler: max_length must leave room for text{most}, not {wanted}.")
    return wanted
