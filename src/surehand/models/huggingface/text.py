"""The base classes of the handlers for text models, and the limits on a text's length.

    TextModel           tokenises, counts tokens as the cost, and pads
      EncoderModel      makes one pass for each text, which the speed settings can accelerate
      BatchedModel      batches texts only if padding does not change their answers
        WindowedModel   is both of those, and reads a long text as overlapping windows

A classifier is both an EncoderModel and a BatchedModel. A generator is only a BatchedModel.
"""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.acceleration.plan import after_load
from surehand.core.errors import InvalidInput, quote
from surehand.core.pieces import Usage
from surehand.models.base import in_groups
from surehand.models.huggingface.positions import token_limit
from surehand.models.huggingface.pretrained import Pretrained, check_tokenizer, loading

Tokens = dict[str, list[int]]

_MAX_WINDOWS = 64
# Prose has about four characters to a token. This limit only avoids tokenising a text that could
# never fit.
_CHARACTERS_PER_WINDOW_TOKEN = 20

# This bounds the work of tokenising. Words never come near it. A long run of spaces can, because it
# may make no tokens, and the text is then cut or refused although its tokens would fit.
CHARACTERS_PER_TOKEN = 200


class TextModel(Pretrained):
    """Tokenises each text once, counts its tokens as its cost, and pads only within a chunk."""

    _auto_class: ClassVar[str]
    _option_types: ClassVar[dict[str, type]] = {**Pretrained._option_types, "max_length": int}
    _embedding_rows: int | None = None

    def load(self, model_dir: Path, device: str) -> Any:
        is_encoder = isinstance(self, EncoderModel)
        with loading(self, model_dir, device, is_probed=is_encoder) as folder:
            import transformers

            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **self._source)
            check_tokenizer(self.tokenizer, model_dir)
            model = getattr(transformers, self._auto_class).from_pretrained(folder, **self._source)
        self.max_length = token_limit(model, self.tokenizer, self.options.get("max_length"))
        self._embedding_rows = embedding_rows(model)
        if is_encoder and isinstance(self, BatchedModel):
            after_load(partial(probe_padding_in_float32, self, model))
        self._speed_up(model)
        return model

    def _speed_up(self, network: Any) -> None:
        """Make the loaded network faster, in place."""
        from surehand.core.acceleration.precision import apply_precision

        apply_precision(network)
        if self.device == "cpu":
            pack_linear_layers(network)

    def cost(self, tokens: Tokens) -> int:
        return len(tokens["input_ids"])

    def _clip(self, text: str) -> str:
        """Cut a text by characters, so that a huge one is cheap to tokenise."""
        limit = self.max_length * CHARACTERS_PER_TOKEN
        keeps_end = self.tokenizer.truncation_side == "left"
        return check_unicode(text[-limit:] if keeps_end else text[:limit])

    def _tokenize(self, *texts: str) -> Tokens:
        clipped = map(self._clip, texts)
        tokens = self.tokenizer(*clipped, truncation=True, max_length=self.max_length)
        return self._readable(dict(tokens))

    def _readable(self, tokens: Tokens) -> Tokens:
        """Return the tokens, or refuse them if the model cannot read them."""
        if not tokens["input_ids"]:
            raise InvalidInput("the text is empty, and this model needs at least one token")
        self._check_ids(tokens["input_ids"])
        return tokens

    def _check_ids(self, ids: list[int]) -> None:
        """Refuse a token that was added to the tokenizer but not to the model's embeddings."""
        highest = max(ids, default=0)
        if self._embedding_rows and highest >= self._embedding_rows:
            token = self.tokenizer.convert_ids_to_tokens(highest)
            raise InvalidInput(f"the model has no embedding for the token {quote(token)}")

    def _pad(self, batch: list[Tokens]) -> dict[str, Any]:
        import torch

        longest = max(len(tokens["input_ids"]) for tokens in batch)
        rows = [self._lengthen(tokens, longest - len(tokens["input_ids"])) for tokens in batch]
        columns = [[row[name] for row in rows] for name in rows[0]]
        # Copy all inputs to the GPU at once, from pinned memory, so that the CPU need not wait.
        is_cuda = self.device.startswith("cuda")
        block = torch.tensor(columns, pin_memory=is_cuda).to(self.device, non_blocking=is_cuda)
        return dict(zip(rows[0], block))

    def _lengthen(self, tokens: Tokens, count: int) -> Tokens:
        """Add `count` padding tokens on the right, where they change no token's position."""
        fill = {"input_ids": self._pad_token_id() or 0}
        return {name: row + [fill.get(name, 0)] * count for name, row in tokens.items()}

    def _pad_token_id(self) -> int | None:
        token_id: int | None = getattr(self.model.config, "pad_token_id", None)
        return token_id


class EncoderModel(TextModel):
    """Reads a text in one pass, so it can skip padding and use any runtime or precision."""

    # Larger chunks gain little on a CPU, and a small request must wait for the running chunk to
    # end.
    _cpu_budget = 448

    def _speed_up(self, network: Any) -> None:
        from surehand.core.acceleration.encoders import optimise_encoder
        from surehand.core.acceleration.precision import half_dtype

        # The conversion moves the network only after `load`, and a subclass's `load` may run it.
        if half_dtype() and self._overrides("load"):
            network.to(self.device)
        optimise_encoder(network, self.tokenizer, self.max_length, self._decides(network))

    def _decides(self, network: Any) -> str | None:
        """Return a classifier's `decision_rule` for `optimise_encoder`, or else None."""
        return None


def tokens_read(handler: Any, tokens: Any, answer: Any) -> Usage | None:
    """The `usage_of` a handler whose items are `Tokens`. A subclass's may be anything else."""
    ids = tokens.get("input_ids") if isinstance(tokens, dict) else None
    return input_usage(handler, len(ids)) if isinstance(ids, list) else None


def input_usage(handler: Any, count: int) -> Usage:
    """A text that fills the model may have been cut."""
    return Usage(count, 0, "length" if count >= getattr(handler, "max_length", 0) else "stop")


def embedding_rows(network: Any) -> int | None:
    try:
        return getattr(network.get_input_embeddings(), "num_embeddings", None)
    except NotImplementedError:  # CANINE hashes characters, and has no embedding table.
        return None


class BatchedModel(TextModel):
    """Lets texts share a pass only if `padding_is_safe` finds that their answers stay the same."""

    def _logits(self, batch: list[Tokens]) -> Any:
        """Run one pass, and return a row of float32 logits on the CPU for each item."""
        return self.model(**self._pad(batch)).logits.float().cpu()

    def _logits_as_if_alone(
        self, batch: list[Tokens], keys: Sequence[Hashable] | None = None
    ) -> list[Any]:
        """Return the logits that each item would get alone. Items with equal keys share a pass."""
        return in_groups(self._logits, batch, self._keys(keys or [None] * len(batch)))

    def _keys(self, wanted: Sequence[Hashable]) -> Sequence[Hashable]:
        """Return the keys for `in_groups`: `wanted`, or distinct keys if padding is unsafe."""
        return wanted if len(wanted) == 1 or self._pads_safely else range(len(wanted))

    @cached_property
    def _pads_safely(self) -> bool:
        from surehand.core.acceleration.padding import padding_is_safe

        def run(texts: list[str]) -> Any:
            return self._logits([self._tokenize(text) for text in texts])

        return padding_is_safe(run, self.model.dtype)


def probe_padding_in_float32(handler: Any, model: Any) -> None:
    """Test padding before a conversion to half precision, whose rounding would hide its effect."""
    import torch

    from surehand.core.acceleration.backends import weights_dtype
    from surehand.core.acceleration.precision import half_dtype

    if not half_dtype() or weights_dtype(model) != torch.float32:
        return
    # The handler has no model yet, and the weights may not have reached its device.
    early = copy.copy(handler)
    early.model, early.device = model, str(model.device)
    # Some models have kernels only for a GPU. They are tested at their first batch.
    with suppress(Exception), torch.no_grad():
        handler._pads_safely = early._pads_safely


class TokenWindow(NamedTuple):
    tokens: Tokens
    encoding: Any
    """Each token's offsets in the text, or None if the tokenizer is not a fast one."""


class WindowedText(NamedTuple):
    text: str
    windows: list[TokenWindow]


class WindowedModel(EncoderModel, BatchedModel):
    """A model that scores each token, and so can read a long text as overlapping windows."""

    def load(self, model_dir: Path, device: str) -> Any:
        model = super().load(model_dir, device)
        self.tokenizer.truncation_side = "right"  # Offsets count from the start of the text.
        return model

    def cost(self, passage: WindowedText) -> int:  # type: ignore[override]
        return sum(len(window.tokens["input_ids"]) for window in passage.windows)

    def _check_fits(self, text: str, room: int, overlap: int, what: str) -> None:
        """Refuse a text that needs too many windows. One window holds `room` of its tokens."""
        maximum = room + (_MAX_WINDOWS - 1) * (room - overlap)
        if len(text) > maximum * _CHARACTERS_PER_WINDOW_TOKEN:
            raise InvalidInput(f"the {what} is longer than {_MAX_WINDOWS} windows. Split it")
        count_tokens(self.tokenizer, text, maximum, what)

    def _windows(self, *texts: str, truncation: str, overlap: int) -> list[TokenWindow]:
        cut = self.tokenizer(
            *texts,
            truncation=truncation,
            max_length=self.max_length,
            stride=overlap,
            return_overflowing_tokens=True,
        )
        del cut["overflow_to_sample_mapping"]
        return [
            TokenWindow(self._readable({name: rows[index] for name, rows in cut.items()}), encoding)
            for index, encoding in enumerate(cut.encodings)
        ]

    def _logits_by_window(self, passages: list[WindowedText]) -> Iterator[list[Any]]:
        """Yield, for each passage, the logits of each of its windows without their padding."""
        batch = [window.tokens for passage in passages for window in passage.windows]
        # A long passage gets a chunk to itself, but its windows may still need several passes.
        step = max(len(passages), int(self.max_batch_cost or 0) // self.max_length)
        padded = self._logits_as_if_alone(batch, [index // step for index in range(len(batch))])
        rows = (row[: len(tokens["input_ids"])] for row, tokens in zip(padded, batch))
        return (list(islice(rows, len(passage.windows))) for passage in passages)


def check_unicode(text: str) -> str:
    """Refuse a lone surrogate, which JSON can express but no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"character {error.start} is half of a surrogate pair") from None
    return text


def too_long(what: str, limit: int) -> InvalidInput:
    return InvalidInput(f"the {what} has more than {limit:,} tokens. Shorten it")


def count_tokens(tokenizer: Any, text: str, limit: int, what: str = "text") -> int:
    """Count a text's tokens without the special ones, and refuse it if it has over `limit`."""
    if len(text) <= limit * CHARACTERS_PER_TOKEN:
        tokens = tokenizer(check_unicode(text), add_special_tokens=False, verbose=False)
        if len(tokens["input_ids"]) <= limit:
            return len(tokens["input_ids"])
    raise too_long(what, limit)
