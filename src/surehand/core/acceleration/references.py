"""Compares a faster model's answers with the reference answers, which float32 gave."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from surehand.core.acceleration.plan import current_plan
from surehand.core.errors import summarize
from surehand.core.logs import logger

# The largest relative error that is accepted. These limits only tell a fault from rounding.
# `surehand tune` measures whether the rounding itself is acceptable.
TOLERANCES = {"int8": 0.2, "bfloat16": 0.1, "float16": 0.02, "tf32": 0.02, "float32": 1e-3}


class _ReferenceMismatch(Exception):
    pass


def relative_error(answers: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    if [each.shape for each in answers] != [each.shape for each in expected]:
        raise _ReferenceMismatch("its answers have other shapes than the reference answers")
    pairs = [(got.float(), want.float()) for got, want in zip(answers, expected)]
    errors = [
        torch.where(got == want, 0, got - want).norm()
        / want.nan_to_num(0, 0, 0).norm().clamp_min(1e-12)
        for got, want in pairs
    ]
    return float(torch.stack(errors).max())


def check_error(error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise _ReferenceMismatch(
            f"on this machine its answers are {error:.1%} away from the reference answers"
        )
    logger.info("Using %s, which is near enough to the reference answers.", current_plan())


def describe_failure(error: Exception) -> str:
    return str(error) if isinstance(error, _ReferenceMismatch) else summarize(error)
