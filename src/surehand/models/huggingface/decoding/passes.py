"""The interface of a network's forward passes: one reads prompts, and one extends a batch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False)
class Row:
    """A sequence, as the network sees it."""

    tokens: list[int]
    """The decoder's input, of which the first `cached` have been through the network."""
    source: list[int]
    """The encoder's input, if there is an encoder."""
    cached: int = 0
    pasts: list[Any] = field(default_factory=list)
    """The self-attention and any cross-attention cache, unless a `Batch` holds them."""
    needs_logits: bool = True
    """This is false if its next token is simply the one with the highest logit."""


class Batch:
    """The rows that make their next tokens in one pass."""

    def __init__(self, caches: list[Any]) -> None:
        self.rows: list[Row] = []
        self.caches = caches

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
    """Each pass returns the float32 logits of each row's next token.

    If no row `needs_logits`, a pass may return the best tokens instead, in a tensor with one axis.
    """

    spare_columns = 64
    """How many tokens a batch can make before its cache is copied to a larger one."""
    prompt_padding = 24
    """On a CPU, reading this many tokens of padding costs as much as another pass."""
    knows_positions = True
    """Whether the rows of a pass can be at different positions."""

    def __init__(self, model: Any) -> None:
        self.model, self.has_encoder = model, bool(model.config.is_encoder_decoder)

    def new_batch(self) -> Batch:
        raise NotImplementedError

    def read(self, rows: list[Row], limit: int) -> torch.Tensor | None:
        """Cache up to `limit` more tokens of each row. Only rows with no cache share a pass.

        None means that it has cached all but each row's last token, which `extend` then runs.
        """
        raise NotImplementedError

    def extend(self, batch: Batch, part: slice) -> torch.Tensor:
        """Run the last token of some rows. A pass that fails can be repeated."""
        raise NotImplementedError
