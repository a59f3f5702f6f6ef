"""Tests whether padding changes a model's answers, for every handler that has to ask.

Most models mask padding out, so texts of different lengths can share a batch. FNet, ConvBERT, XLNet
and others do not, and nothing in a config says so. The only way to know is to run the model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from surehand.core.acceleration.float32 import in_float32
from surehand.core.logs import logger

# These are short enough for a convolution to reach the padding. One has an odd number of tokens and
# the other an even number, which matters to a model that pools pairs of tokens.
_SHORT_TEXTS = ("a", "a film")
_LONG_TEXT = "the film was not good, but it was long. " * 3


@in_float32()  # An accelerated copy's rounding would fail the test.
def padding_is_safe(run: Callable[[list[str]], Any], dtype: torch.dtype) -> bool:
    """Return whether short texts get the same outputs beside a long text as they get alone.

    `run` passes a batch of texts through the model, and returns a row of numbers for each text.
    `dtype` is the type of the model's weights.
    """
    try:
        batch = run([*_SHORT_TEXTS, _LONG_TEXT])
        for text, row in zip(_SHORT_TEXTS, batch):
            alone, padded = _as_tensor(run([text])[0]), _as_tensor(row)
            if not equal_within_rounding(padded[: len(alone)], alone, dtype):
                break
        else:
            return True
    except (ValueError, AssertionError):  # A decoder that has no pad token refuses every batch.
        pass
    logger.info("Padding would change this model's answers, so texts run one at a time.")
    return False


def _as_tensor(row: Any) -> torch.Tensor:
    tensor = torch.as_tensor(row)
    return tensor if tensor.ndim else tensor[None]  # A reranker gives one number for each text.


def equal_within_rounding(actual: Any, expected: Any, dtype: torch.dtype) -> bool:
    """Return whether two tensors differ by no more than arithmetic in `dtype` can explain."""
    largest = expected.abs().max()
    tolerance = max(1e-4 * max(1, largest), 8 * torch.finfo(dtype).eps * largest)
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance)
