"""The forward passes of a transformers model, which work for most architectures."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from surehand.models.huggingface.decoding.caches import KeyValues, cache_of, past_of
from surehand.models.huggingface.decoding.passes import Batch, Passes, Row


class TorchPasses(Passes):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        names = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in names else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in names else {}
        self._device = model.device
        self._encoded: torch.Tensor | None = None
        self._positions = None
        self.knows_positions = "position_ids" in names
        if self.has_encoder:
            decoder = model.get_decoder()
            self._positions = getattr(decoder, "embed_positions", None)
            self.knows_positions = self._positions is not None or any(
                hasattr(each, "relative_attention_bias") for each in decoder.modules()
            )

    def new_batch(self) -> Batch:
        return Batch([KeyValues(self.spare_columns), *([KeyValues(0)] if self.has_encoder else [])])

    def read(self, rows: list[Row], limit: int) -> torch.Tensor:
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
