"""Converts a ready-made handler's own networks to half precision, and keeps no float32 copy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from math import inf
from typing import Any

import torch

from surehand.core.acceleration.backends import unsupported_reason, weights_dtype
from surehand.core.acceleration.plan import HALF_PRECISIONS, current_plan
from surehand.core.acceleration.references import (
    TOLERANCES,
    check_error,
    describe_failure,
    relative_error,
)
from surehand.core.acceleration.tf32 import full_float32
from surehand.core.devices.resources import usable_memory
from surehand.core.errors import ModelFailed
from surehand.core.logs import logger
from surehand.core.settings import Settings

Probe = Callable[[], Sequence[Any]]
"""Runs the model on sample inputs, wherever its weights are now, and returns arrays or tensors."""

_MEMORY_SHARE = 0.5  # The rest is left for caches, activations and other models.


def half_dtype() -> torch.dtype | None:
    """Return the half precision that the settings ask for, if this device can gain from it."""
    plan = current_plan()
    precision = plan.settings.precision
    is_usable = precision in HALF_PRECISIONS and not unsupported_reason(plan.settings, plan.device)
    return getattr(torch, precision) if is_usable else None


def needs_float32(network: Any) -> bool:
    """Whether a network that was saved in half precision should compute in float32 on this CPU."""
    plan, name = current_plan(), str(weights_dtype(network)).removeprefix("torch.")
    if plan.device != "cpu" or name not in HALF_PRECISIONS or is_quantised(network):
        return False
    # These compute in float32, and must agree with torch.
    if plan.settings.runtime in ("onnx", "ctranslate2"):
        return True
    if not unsupported_reason(Settings(precision=name), "cpu"):
        return False
    if not fits_in_memory(network, bytes_per_weight=4):
        logger.warning("This CPU is slow in %s, but float32 would take too much memory.", name)
        return False
    logger.info("Computing in float32, because this CPU has no %s instructions.", name)
    return True


def fits_in_memory(network: Any, bytes_per_weight: int) -> bool:
    count: int = sum(each.numel() for each in network.parameters())
    workers = current_plan().settings.workers or 1
    return workers * count * bytes_per_weight <= _MEMORY_SHARE * usable_memory()


def claim_precision() -> torch.dtype | None:
    """Record that the handler applies `precision` itself. Return `half_dtype`, or log why not."""
    plan, dtype = current_plan(), half_dtype()
    plan.applies_precision = True
    if not dtype and plan.settings.precision in HALF_PRECISIONS:
        plan.fall_back(str(unsupported_reason(plan.settings, plan.device)))
    return dtype


def apply_precision(*networks: Any, probe: Probe | None = None) -> bool:
    """Give the networks the configured precision, in place. Return whether that is a half one.

    They still take and return float32. With a `probe`, they stay in float32 if its answers would
    change too much. Networks that were loaded in the right precision are not converted or checked.
    """
    plan, dtype = current_plan(), claim_precision()
    if plan.settings.precision == "native":
        return False
    # transformers chooses the types in a quantised network as it loads it.
    pending = [
        each
        for each in networks
        if weights_dtype(each) != (dtype or torch.float32) and not is_quantised(each)
    ]
    if not dtype or probe:
        for network in pending:
            network.float()
    if not dtype:
        return False
    wrapped = [_Float32Interface(network, dtype) for network in networks]
    originals = [{name: each.data for name, each in _weights(network)} for network in pending]

    def convert() -> None:
        for network in pending:
            for _, weight in _weights(network):
                weight.data = weight.data.to(dtype)
            network.to(plan.device)
        for network, interface in zip(networks, wrapped):
            network.forward = interface

    def undo() -> None:
        for network, saved in zip(pending, originals):
            for name, weight in _weights(network):
                weight.data = saved[name].to(weight.device)
        for network, interface in zip(networks, wrapped):
            network.forward = interface.__wrapped__

    if not (probe and pending):
        return convert_if_close(convert, undo, None)

    def probe_where_it_runs() -> Sequence[Any]:
        try:
            return probe()
        except Exception:  # Some models have kernels only for a GPU.
            for network in pending:
                network.to(plan.device)
            return probe()

    return convert_if_close(convert, undo, probe_where_it_runs)


def convert_if_close(
    convert: Callable[[], None], undo: Callable[[], None], probe: Probe | None
) -> bool:
    """Call `convert`, and then `undo` if the probe's answers are too far from float32's."""
    plan = current_plan()
    if not probe:
        convert()
        return True
    with full_float32():
        expected = _answers(probe)
    try:
        convert()
        check_error(relative_error(_answers(probe), expected), TOLERANCES[plan.settings.precision])
    except Exception as error:
        undo()
        plan.fall_back(describe_failure(error))
        return False
    return True


def is_quantised(network: Any) -> bool:
    return bool(getattr(network, "is_quantized", False))


def _answers(probe: Probe) -> list[torch.Tensor]:
    with torch.no_grad():
        return [torch.as_tensor(each).cpu() for each in probe()]


def _weights(network: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in chain(network.named_parameters(), network.named_buffers()):
        # transformers keeps rotary frequencies in float32, as positions multiply their error.
        if tensor.is_floating_point() and not name.endswith("inv_freq"):
            yield name, tensor


class _Float32Interface:
    """A half-precision network's `forward`, for callers that send and expect float32."""

    def __init__(self, network: Any, dtype: torch.dtype) -> None:
        self.__wrapped__ = network.forward  # `generate` reads the signature through this name.
        self._dtype = dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.__wrapped__(*_cast(args, self._dtype), **_cast(kwargs, self._dtype))
        if self._dtype == torch.float16:
            check_no_overflow(output, "Set precision to bfloat16")
        return _cast(output, torch.float32)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Cast a tensor, or a container's tensors and tuples of them. Caches are deeper, and stay."""

    def cast(each: Any) -> Any:
        if type(each) is tuple:  # Such as hidden_states and attentions.
            return tuple(part.to(dtype) if _is_float(part) else part for part in each)
        return each.to(dtype) if _is_float(each) else each

    if type(value) is tuple:
        return tuple(map(cast, value))
    if isinstance(value, dict):
        for name, each in list(value.items()):
            value[name] = cast(each)
    return cast(value)


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def check_no_overflow(output: Any, cure: str) -> None:
    """Refuse NaN or infinity, from which a generator or a classifier would still pick an answer."""
    parts = output.values() if isinstance(output, Mapping) else output
    first = next(filter(_is_float, [output] if torch.is_tensor(output) else parts), None)
    if first is not None and first.numel() and not first.max() < inf:
        raise ModelFailed(f"the model's numbers overflow float16. {cure}")
