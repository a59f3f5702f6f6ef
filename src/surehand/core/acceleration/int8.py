"""int8 linear layers. Each input row has its own scale, so no item affects another's answer.

torch's public dynamic quantisation uses one scale for a whole batch, so this module calls the
private oneDNN operators directly.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from surehand.core.errors import SetupError

# Weights use seven bits. Without VNNI, x86 adds pairs of products in 16 bits, and eight-bit weights
# would saturate those sums.
_MAX_WEIGHT = 63
MAX_INPUT = 127
INPUT_ZERO_POINT = 128
MIN_PEAK = 1e-20
MIN_WEIGHTS = 256
"""A layer with fewer weights than this gains nothing from int8."""


def quantise(
    weight: torch.Tensor, has_eight_bits: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the weights as int8, and a scale for each output."""
    largest = MAX_INPUT if has_eight_bits else _MAX_WEIGHT
    scales = weight.detach().abs().amax(1).clamp_min(MIN_PEAK) / largest
    return (weight.detach() / scales[:, None]).round().to(torch.int8), scales


def smoothing_factors(
    module: torch.nn.Module, example: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return factors that even out the inputs of each layer with more outputs than inputs.

    A few input channels are far larger than the rest, which would be left with hardly any bits. The
    inputs are multiplied by the factors, and the weights divided by them. In BERT these layers
    cause about half of the error, and their inputs are the cheapest to scale.
    """
    found = {}

    def record(name: str, layer: Any, given: Any) -> None:
        peaks = given[0].reshape(-1, layer.in_features).abs().amax(0)
        factors = (layer.weight.abs().amax(0) / peaks.clamp_min(peaks.median())).sqrt()
        if factors.isfinite().all() and factors.all():
            found[name] = factors.cpu()

    with ExitStack() as hooks:
        for name, layer in _linear_layers(module).items():
            if layer.out_features > layer.in_features:
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        module(*example)
    return found


def smoothed(module: torch.nn.Module, factors: dict[str, torch.Tensor]) -> torch.nn.Module:
    """Return a copy of the module that applies the factors, and gives the same answers."""
    clone = _clone(module, factors) if factors else module
    for name, each in factors.items():
        layer: Any = clone.get_submodule(name)
        layer.weight = torch.nn.Parameter(layer.weight / each.to(layer.weight.device))
    return clone


def why_no_gain(module: Any) -> str | None:
    """Return why int8 is not worth trying on a model, or None if it is."""
    if not isinstance(module, torch.nn.Module):
        return None
    linear, convolutions = (
        sum(part.weight.numel() for part in module.modules() if isinstance(part, kind))
        for kind in (torch.nn.Linear, torch.nn.Conv2d)
    )
    if convolutions > linear:
        return "int8 is for linear layers, and this model is mostly convolutions"
    return None


def quantise_layers(module: torch.nn.Module) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    layers = {name: quantise(layer.weight.cpu()) for name, layer in _linear_layers(module).items()}
    if not layers:
        raise SetupError(
            "precision is int8, but the model has no torch.nn.Linear layer to quantise. "
            "For a saved module, set runtime to onnx."
        )
    return layers


def with_int8_layers(
    module: torch.nn.Module, layers: dict[str, Any], factors: dict[str, torch.Tensor]
) -> torch.nn.Module:
    clone = _clone(module, factors)
    for name, (weight, scales) in layers.items():
        layer: Any = clone.get_submodule(name)
        layer.forward = _Int8Forward(weight, scales, layer.bias)
    return clone


def _linear_layers(module: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    return {
        name: layer
        for name, layer in module.named_modules()
        if type(layer) is torch.nn.Linear and layer.weight.numel() >= MIN_WEIGHTS
    }


def _clone(module: torch.nn.Module, factors: dict[str, torch.Tensor]) -> torch.nn.Module:
    """Return a copy that shares the module's tensors, and multiplies inputs by `factors`."""
    clone = copy.deepcopy(module, {id(t): t for t in (*module.parameters(), *module.buffers())})
    for name, each in factors.items():
        layer: Any = clone.get_submodule(name)
        layer.register_forward_pre_hook(partial(_scale, each.to(layer.weight.device)))
    return clone


def _scale(factors: torch.Tensor, _: Any, given: Any) -> Any:
    return given[0] * factors


class _Int8Forward:
    def __init__(self, weight: torch.Tensor, scales: torch.Tensor, bias: Any) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(weight, None)
        self._scales, self._zeros = scales, torch.zeros(len(scales), dtype=torch.int64)
        self._bias = torch.zeros(len(scales)) if bias is None else bias.detach()

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        peaks = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True))
        steps = peaks.clamp_min(MIN_PEAK) / MAX_INPUT
        integers = (rows / steps).add_(INPUT_ZERO_POINT + 0.5).to(torch.uint8)
        sums = torch.ops.onednn.qlinear_pointwise(
            *(integers, 1.0, INPUT_ZERO_POINT, self._packed, self._scales, self._zeros, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        )
        return torch.addcmul(self._bias, sums, steps).reshape(*inputs.shape[:-1], -1)
