"""Sharing a pass through the model only where that changes no text's answer."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from surehand.core.logs import logger
from surehand.models.grouping import in_groups
from surehand.models.huggingface.text import EncoderModel, Tokens

# Short enough for a convolution to reach the padding, and both odd and even for one that pools.
_SHORT_PROBES = ("a", "a film")
_LONG_PROBE = "the film was not good, but it was long. " * 3


class BatchedModel(EncoderModel):
    def _logits(self, batch: list[Tokens]) -> Any:
        """One pass through the model: a row for each item, in float32 on the CPU."""
        return self.model(**self._pad(batch)).logits.float().cpu()

    def _logits_as_if_alone(
        self, batch: list[Tokens], keys: Sequence[Hashable] | None = None
    ) -> list[Any]:
        """Only items with equal `keys` share a pass."""
        return in_groups(self._logits, batch, self._keys(keys or [None] * len(batch)))

    def _keys(self, wanted: Sequence[Hashable]) -> Sequence[Hashable]:
        """For `in_groups`: those wanted, unless every item must run alone."""
        return wanted if len(wanted) == 1 or self._pads_safely else range(len(wanted))

    @cached_property
    def _pads_safely(self) -> bool:
        """Tried, not looked up: FNet, ConvBERT and XLNet all see padding, each in its own way."""
        from surehand.core.acceleration.encoders import exactly

        short = [self._tokenize(text) for text in _SHORT_PROBES]
        try:
            with exactly(self.model):
                padded = self._logits([*short, self._tokenize(_LONG_PROBE)])
                alone = [self._logits([each])[0] for each in short]
            if all(map(self._agree, alone, padded)):
                return True
        except (ValueError, AssertionError):  # A decoder with no pad token refuses any batch.
            pass
        logger.info("Padding would change this model's answers, so texts run one at a time.")
        return False

    def _agree(self, alone: Any, padded: Any) -> bool:
        import torch

        padded = padded[: len(alone)]
        rounding = max(1e-4, 8 * torch.finfo(self.model.dtype).eps) * max(1, alone.abs().max())
        return padded.shape == alone.shape and bool((padded - alone).abs().max() <= rounding)
