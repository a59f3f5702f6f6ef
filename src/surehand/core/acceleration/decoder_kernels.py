"""Linear layers for a generator on a CPU, whose steps have few rows and mostly read weights.

FBGEMM's operators cost far less for each call than oneDNN's, and need no kernel for each number of
rows. torch has no public API for them, so the caller must try them before it relies on them.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from surehand.core.acceleration.int8 import INPUT_ZERO_POINT, MAX_INPUT, MIN_PEAK, quantise

Kernel = Callable[[torch.Tensor], torch.Tensor]
"""Multiplies rows by a layer's weights, and adds no bias."""

_ROTATED_CHANNELS = 64
# float16 rounds the very smallest weights by up to this, as float32 rounds a sum of 0.5.
_FLOAT16_UNDERFLOW = 2**-25


def float32_kernel(weight: torch.Tensor) -> Kernel:
    """Compute in float32. Weights that were saved in half precision are read at half the size."""
    if (weight.half().float() - weight).abs().max() <= _FLOAT16_UNDERFLOW:
        halved = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), None)
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return lambda rows: multiply(rows, halved)
    packed, width = torch.ops.mkldnn._reorder_linear_weight(weight, 16), weight.shape[1]

    def kernel(rows: torch.Tensor) -> Any:
        if rows.numel() == width:  # One row gains nothing from packed weights.
            return torch.nn.functional.linear(rows, weight)
        return torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], "")

    return kernel


def rotation_for(width: int) -> torch.Tensor:
    """Return the matrix that rotates each block of a layer's input channels, before int8.

    A few of a generator's channels are far larger than the rest, which would be left with hardly
    any bits. Rotating both the inputs and the weights spreads them out, and keeps the product.
    """
    return _hadamard(math.gcd(width, _ROTATED_CHANNELS))


def rotated(weight: torch.Tensor) -> torch.Tensor:
    rotation = rotation_for(weight.shape[1])
    return (weight.reshape(-1, len(rotation)) @ rotation).view(weight.shape)


def quantise_rotated(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rotated weights as int8, and a scale for each output."""
    return quantise(rotated(weight), has_eight_bits=cpu_has_vnni())


def int8_kernel(weight: torch.Tensor) -> Kernel:
    """Compute in int8, with a scale for each row, so that no sequence sets another's precision."""
    width = weight.shape[1]
    rotation = rotation_for(width)
    block = len(rotation)
    integers, scales = quantise_rotated(weight)
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch has deprecated the type that FBGEMM packs from.
        quantised = torch._make_per_channel_quantized_tensor(integers, scales.double(), zeros, 0)
        packed = torch.ops.quantized.linear_prepack(quantised, None)
    with_own_scale = torch.ops.quantized.linear_dynamic.default
    with_given_scale = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default

    def kernel(rows: torch.Tensor) -> Any:
        rows = torch.mm(rows.reshape(-1, block), rotation).view(rows.shape)
        if rows.numel() == width:
            return with_own_scale(rows, packed, False)
        peaks = rows.abs().amax(-1, True).clamp_min_(MIN_PEAK)
        product = with_given_scale(rows.div_(peaks), 1 / MAX_INPUT, INPUT_ZERO_POINT, packed)
        return product.mul_(peaks)

    return kernel


@cache
def _hadamard(size: int) -> torch.Tensor:
    """Return an orthogonal matrix whose entries all have one magnitude."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1], [1, -1]]) / math.sqrt(2), _hadamard(size // 2))


def cpu_has_vnni() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    return bool(getattr(torch.cpu, "_is_vnni_supported", bool)())
