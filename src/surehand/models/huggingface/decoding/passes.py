"""The forward passes of a transformers model: one reads prompts, and one extends a batch."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from surehand.models.huggingface.decoding.caches import KeyValues, Past, cache_of, past_of

_SPARE_COLUMNS = 64


@dataclass(eq=False)
class Row:
    """A sequence, as the network sees it."""

    tokens: list[int]
    """The decoder's input, of which the first `cached` have been through the network."""
    source: list[int]
    """The encoder's input, if there is an encoder."""
    cached: int = 0
    pasts: list[Past] = field(default_factory=list)
    """The self-attention and any cross-attention cache, unless a `Batch` holds them."""


class Batch:
    """The rows that make their next tokens in one pass."""

    def __init__(self, has_encoder: bool) -> None:
        self.rows: list[Row] = []
        self.caches = [KeyValues(_SPARE_COLUMNS), *([KeyValues(0)] if has_encoder else [])]

    def add(self, row: Row) -> None:
        for cache, past in zip(self.caches, row.pasts):
            cache.make_room(past)
        for cache, past in zip(self.caches, row.pasts):
            cache.add(past)
        self.rows.append(row)
        row.pasts = []

    def remove(self, row: Row, keeps_cache: bool = False) -> None:
        index = self.rows.index(row)
        if keeps_cache:
            row.pasts = [cache.copy_of(index) for cache in self.caches]
        for cache in self.caches:
            cache.remove(index)
        self.rows[index] = self.rows[-1]
        self.rows.pop()

    def prepare_step(self) -> None:
        for cache in self.caches:
            cache.prepare_step()

    def finish_step(self) -> None:
        self.caches[0].finish_step()
        for row in self.rows:
            row.cached += 1


class Passes:
    """Each pass returns the float32 logits of each row's next token."""

    def __init__(self, model: Any) -> None:
        self.model, self.has_encoder = model, bool(model.config.is_encoder_decoder)
        names = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in names else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in names else {}
        self._device = model.device
        self._encoded: torch.Tensor | None = None
        self._positions = None
        self.knows_positions = "position_ids" in names
        """Whether the rows of a pass can be at different positions."""
        if self.has_encoder:
            decoder = model.get_decoder()
            self._positions = getattr(decoder, "embed_positions", None)
            self.knows_positions = self._positions is not None or any(
                hasattr(each, "relative_attention_bias") for each in decoder.modules()
            )

    def read(self, rows: list[Row], limit: int) -> torch.Tensor:
        """Cache up to `limit` more tokens of each row. Only rows with no cache share a pass."""
        return self._read_sources(rows) if self.has_encoder else self._read_prompts(rows, limit)

    def _read_prompts(self, rows: list[Row], limit: int) -> torch.Tensor:
        done = rows[0].cached
        chunks = [row.tokens[done : done + limit] for row in rows]
        width = max(map(len, chunks))
        mask = self._tensor([[0] * (width - len(c)) + [1] * (done + len(c)) for c in chunks])
        cache = cache_of(rows[0].pasts[0] if done else [])
        logits = self._forward(
            cache,
            input_ids=self._tensor([c[:1] * (width - len(c)) + c for c in chunks]),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, done:],
        )
        for index, (row, chunk) in enumerate(zip(rows, chunks)):
            row.cached += len(chunk)
            row.pasts = [past_of(cache, index, slice(-row.cached, None))]
        return logits

    def _read_sources(self, rows: list[Row]) -> torch.Tensor:
        """An encoder reads in both directions, so its input cannot be cut into chunks."""
        width = max(len(row.source) for row in rows)
        pad = getattr(self.model.config, "pad_token_id", None) or 0
        ids = self._tensor([row.source + [pad] * (width - len(row.source)) for row in rows])
        mask = self._tensor([[1] * len(r.source) + [0] * (width - len(r.source)) for r in rows])
        encoded = self.model.get_encoder()(input_ids=ids, attention_mask=mask, return_dict=True)
        own, cross = DynamicCache(), DynamicCache()
        logits = self._forward(
            EncoderDecoderCache(own, cross),
            encoder_outputs=encoded,
            attention_mask=mask,
            decoder_input_ids=self._tensor([row.tokens for row in rows]),
        )
        self._encoded = torch.zeros_like(encoded[0][:1, :1])
        for index, row in enumerate(rows):
            row.cached = len(row.tokens)
            columns = slice(len(row.source))
            row.pasts = [past_of(own, index, slice(None)), past_of(cross, index, columns)]
        return logits

    def extend(self, batch: Batch, part: slice) -> torch.Tensor:
        """Run the last token of some rows. A pass that fails can be repeated."""
        rows = batch.rows[part]
        ids = self._tensor([row.tokens[-1:] for row in rows])
        own, mask = batch.caches[0].view(part)
        if self._encoded is None:
            positions = self._tensor([[row.cached] for row in rows])
            return self._forward(own, input_ids=ids, attention_mask=mask, position_ids=positions)
        cross, source_mask = batch.caches[1].view(part)
        # With the cross-attention cached, only the shape of the encoder's output matters.
        encoded: Any = self._encoded.expand(*source_mask.shape, -1)
        with ExitStack() as stack:
            if self._positions is not None:
                hook = partial(_embed_own_positions, [row.cached for row in rows])
                stack.enter_context(self._positions.register_forward_hook(hook, with_kwargs=True))
            return self._forward(
                EncoderDecoderCache(own, cross),
                encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
                attention_mask=source_mask,
                decoder_input_ids=ids,
                decoder_attention_mask=mask,
            )

    def _forward(self, cache: Any, **inputs: Any) -> torch.Tensor:
        inputs |= {self._cache_name: cache, "use_cache": True, "return_dict": True}
        logits: torch.Tensor = self.model(**inputs, **self._last_only).logits
        return logits[:, -1].float()

    def _tensor(self, rows: list[list[int]]) -> torch.Tensor:
        return torch.tensor(rows, device=self._device)


def _embed_own_positions(
    positions: list[int], module: Any, args: Any, kwargs: Any, _: Any
) -> torch.Tensor:
    """BART and its relatives put all rows at one position, so ask for each row's separately."""
    signature = inspect.signature(module.forward)
    name = "cache_length" if "cache_length" in signature.parameters else "past_key_values_length"
    given = signature.bind(*args, **kwargs).arguments
    given.pop("position_ids", None)
    embedded = {
        position: module.forward(**{**given, name: position}) for position in set(positions)
    }
    shape = len(positions), 1, -1
    return torch.stack([embedded[at].expand(shape)[row] for row, at in enumerate(positions)])
