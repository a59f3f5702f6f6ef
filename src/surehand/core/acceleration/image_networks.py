"""Applies the runtime and precision to a transformers image classifier."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from surehand.core.acceleration.accelerate import Accelerated, accelerate_for
from surehand.core.acceleration.close_calls import are_close_calls
from surehand.core.acceleration.padding import equal_within_rounding
from surehand.core.acceleration.plan import current_plan, keeps_float32, needs_preparing
from surehand.core.acceleration.precision import apply_precision, half_dtype, is_quantised
from surehand.core.acceleration.runtime_trial import OnnxCopy, Round, faster_copy
from surehand.core.logs import logger

Inputs = dict[str, Any]
MakeBatch = Callable[[int], Mapping[str, Any]]
"""Returns the processor's output for this many sample images."""

_TRIAL_ROUNDS = 7


def optimise_image_classifier(
    network: Any, make_batch: MakeBatch, decision_rule: str | None, is_customised: bool
) -> None:
    """Speed the network up in place. Call this after `load`, which may change it until then.

    `decision_rule` is as in `optimise_encoder`. `is_customised` says that a user's code may run
    the network, and may depend on how its tensors are laid out.
    """
    plan, settings = current_plan(), current_plan().settings

    def batch_of(count: int) -> Inputs:
        return {name: _suited_to(network, each) for name, each in make_batch(count).items()}

    def probe() -> list[Any]:
        return [network(**batch_of(1)).logits]

    if is_quantised(network) or plan.modules:  # A subclass has called `accelerate` itself.
        apply_precision(network, probe=probe)
        return
    plan.classifies = bool(decision_rule)
    half = None if keeps_float32(settings) else half_dtype()
    if half:
        _detach_buffers(network)
    is_converted = bool(half) and apply_precision(network, probe=probe)
    if half and not (is_converted and settings.runtime != "eager"):
        plan.modules += 1  # It takes any runtime, even if the conversion has fallen back.
    elif not needs_preparing(settings):
        accelerate_for(network, [])
    elif any(part._forward_hooks for part in network.modules() if part is not network):
        plan.modules += 1
        plan.fall_back("the model has torch hooks, which a copy of it might not call")
    else:
        _accelerate(network, batch_of, decision_rule, is_converted)
    is_torch_float32 = not needs_preparing(settings) or plan.fallbacks
    if is_torch_float32 and plan.device == "cpu" and not is_customised:
        _use_channels_last(network, probe)
        # A model's own code may branch on an image's values, which a trace would miss.
        if type(network).__module__.startswith("transformers."):
            _choose_runtime(network, batch_of)


def _detach_buffers(network: Any) -> None:
    """Buffers load as views, and torch.compile refuses a view whose base has another type."""
    for part in network.modules():
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, buffer.detach())


def _suited_to(network: Any, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(network.device, network.dtype if tensor.is_floating_point() else None)


def _accelerate(
    network: Any, batch_of: Callable[[int], Inputs], decision_rule: str | None, is_converted: bool
) -> None:
    if not is_converted and current_plan().settings.precision != "native":
        network.float()
    original = _CurrentForward(network)
    # A trace can hard-code the example's batch size, so a batch of one is checked too.
    calls = [batch_of(2), batch_of(1)]
    fast = accelerate_for(original, [((), each) for each in calls], is_converted)
    if isinstance(fast, Accelerated):
        network.forward = _AcceleratedForward(network, original, fast, calls[0], decision_rule)


def _choose_runtime(network: Any, batch_of: Callable[[int], Inputs]) -> None:
    """Use ONNX Runtime, if no runtime is set and a trial finds it faster."""
    original, example = _CurrentForward(network), dict[str, Any]()

    def rounds() -> list[Round]:
        example.update(pixel_values=batch_of(2)["pixel_values"])
        return [((example["pixel_values"][:1],), (example["pixel_values"],))] * _TRIAL_ROUNDS

    if onnx_copy := faster_copy(original, rounds):
        run = partial(_run_exactly, onnx_copy, original)
        network.forward = _AcceleratedForward(network, original, run, example, None)


def _run_exactly(onnx_copy: OnnxCopy | None, original: Any, pixel_values: torch.Tensor) -> Any:
    if onnx_copy and onnx_copy.is_usable() and not torch.is_autocast_enabled("cpu"):
        return onnx_copy(pixel_values)
    return original(pixel_values)


@torch.no_grad()
def _use_channels_last(network: Any, probe: Callable[[], list[Any]]) -> None:
    """Store the convolutions' weights so that oneDNN need not rearrange each layer's input."""
    layers = [part for part in network.modules() if isinstance(part, torch.nn.Conv2d)]
    if len(layers) < 2:  # A transformer has one, which only cuts the image into patches.
        return
    with suppress(Exception):  # A network that calls `view` may need the usual layout.
        (expected,) = probe()
        for layer in layers:
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if equal_within_rounding(probe()[0], expected, expected.dtype):
            return
    for layer in layers:
        # Unlike `to`, this also restores the strides of axes whose size is one.
        layer.weight.data = layer.weight.data.clone(memory_format=torch.contiguous_format)


class _CurrentForward(torch.nn.Module):
    """Calls the `forward` that the network has now, without the network's own hooks."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = copy.copy(network)  # It shares the layers.

    def forward(self, pixel_values: torch.Tensor, **others: Any) -> Any:
        return self.network.forward(pixel_values=pixel_values, **others)


class _AcceleratedForward:
    """The replacement for a network's `forward`. Unusual calls still go to the original."""

    def __init__(
        self,
        network: Any,
        original: _CurrentForward,
        fast: Callable[..., Any],
        example: Inputs,
        decision_rule: str | None,
    ) -> None:
        self._network, self._original, self._fast = network, original.network.forward, fast
        self._shapes = _shapes(example)
        self._decision_rule, self._margin = decision_rule, current_plan().settings.close_calls
        self._has_warned = False

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if args or torch.is_grad_enabled() or self._network.training or not self._fits(inputs):
            return self._original(*args, **inputs)
        output = self._fast(**inputs)
        if self._margin:
            is_close = are_close_calls(output.logits, self._decision_rule, self._margin)
            if is_close.any():
                close = {name: each[is_close] for name, each in inputs.items()}
                output.logits[is_close] = self._original(**close).logits
        return output

    def _fits(self, inputs: Inputs) -> bool:
        """A trace can hard-code what depends on an image's size, such as Swin's padding."""
        fits = _shapes(inputs) == self._shapes
        if not (fits or self._has_warned):
            self._has_warned = True
            logger.warning(
                "A call ran in eager torch, as later ones may: the model was prepared only for "
                "inputs with the shapes %s.",
                self._shapes,
            )
        return fits


def _shapes(inputs: Inputs) -> dict[str, tuple[int, ...]]:
    """Return the shape of one item's part of each input."""
    return {name: tuple(getattr(each, "shape", ())[1:]) for name, each in inputs.items()}
