"""What the ready-made handlers for transformers' text models share."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.acceleration.plan import current_plan, needs_preparing
from surehand.core.devices.placement import place
from surehand.core.errors import InvalidInput, quote
from surehand.models.huggingface.limits import CHARACTERS_PER_TOKEN, check_unicode, token_limit
from surehand.models.huggingface.pretrained import Pretrained, check_tokenizer, load_weights

Tokens = dict[str, list[int]]


class TextModel(Pretrained):
    """Tokenises each text once, counts its tokens as its cost, and pads only within a chunk."""

    _auto_class: ClassVar[str]
    _option_types: ClassVar[dict[str, type]] = {**Pretrained._option_types, "max_length": int}
    _embedding_rows: int | None = None

    def load(self, model_dir: Path, device: str) -> Any:
        transformers = self._start_loading(model_dir, device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir, **self._source)
        check_tokenizer(self.tokenizer, model_dir)
        model = load_weights(getattr(transformers, self._auto_class), model_dir, **self._source)
        self.max_length = token_limit(model, self.tokenizer, self.options.get("max_length"))
        self._embedding_rows = embedding_rows(model)
        self._speed_up(model)
        return model

    def _speed_up(self, network: Any) -> None:
        if self.device == "cpu":
            pack_linear_layers(network)

    def cost(self, tokens: Tokens) -> int:
        return len(tokens["input_ids"])

    def _clip(self, text: str) -> str:
        limit = self.max_length * CHARACTERS_PER_TOKEN
        keeps_end = self.tokenizer.truncation_side == "left"
        return check_unicode(text[-limit:] if keeps_end else text[:limit])

    def _tokenize(self, *texts: str) -> Tokens:
        clipped = map(self._clip, texts)
        tokens = self.tokenizer(*clipped, truncation=True, max_length=self.max_length)
        return self._readable(dict(tokens))

    def _readable(self, tokens: Tokens) -> Tokens:
        if not tokens["input_ids"]:
            raise InvalidInput("the text is empty, and this model needs at least one token")
        self._check_ids(tokens["input_ids"])
        return tokens

    def _check_ids(self, ids: list[int]) -> None:
        """A token can be added to a tokenizer and not to its model."""
        highest = max(ids, default=0)
        if self._embedding_rows and highest >= self._embedding_rows:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise InvalidInput(f"the model has no embedding for the token {quote(token)}")

    def _pad(self, batch: list[Tokens]) -> dict[str, Any]:
        import torch

        longest = max(len(tokens["input_ids"]) for tokens in batch)
        rows = [self._lengthen(tokens, longest - len(tokens["input_ids"])) for tokens in batch]
        columns = [[row[name] for row in rows] for name in rows[0]]
        # One copy, from pinned memory, which the CPU need not wait for.
        is_cuda = self.device.startswith("cuda")
        block = torch.tensor(columns, pin_memory=is_cuda).to(self.device, non_blocking=is_cuda)
        return dict(zip(rows[0], block))

    def _lengthen(self, tokens: Tokens, count: int) -> Tokens:
        """On the right, where padding moves no token's position."""
        fill = {"input_ids": self._pad_token_id() or 0}
        return {name: row + [fill.get(name, 0)] * count for name, row in tokens.items()}

    def _pad_token_id(self) -> int | None:
        token_id: int | None = getattr(self.model.config, "pad_token_id", None)
        return token_id


class EncoderModel(TextModel):
    """Reads each text in one pass, so it can skip padding and take any runtime and precision."""

    # Larger chunks gain little on a CPU, and a small request waits for the one that has begun.
    _cpu_budget = 448

    def _speed_up(self, network: Any) -> None:
        from surehand.core.acceleration.encoders import speed_up

        if needs_preparing(current_plan().settings):
            place(network, self.device)
        speed_up(network, self.tokenizer, self.max_length, self._decides(network))

    def _decides(self, network: Any) -> str | None:
        """For a classifier, as `speed_up` takes it."""
        return None


def embedding_rows(network: Any) -> int | None:
    try:
        return getattr(network.get_input_embeddings(), "num_embeddings", None)
    except NotImplementedError:  # CANINE hashes characters, and has no table.
        return None
