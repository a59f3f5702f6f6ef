"""float32 and bfloat16 linear layers on a CPU, with their weights laid out once for oneDNN.

torch gives these layers to a BLAS that rearranges the weights on every call, which is most of the
time that a short text takes. The precision stays as it was.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import time
from typing import Any, Callable

from surehand.core.logs import logger

_LEAST_WEIGHTS = 2**16  # Below this, the call costs more than it saves.
_MOST_BYTES = 2**29  # The layout is a second copy, so large models go without.
_USUAL_ROWS = 64
_TRIAL_ROWS = 24  # A short text, where the two differ most.
_TRIALS = 7
_SAMPLED_WEIGHTS = 8
_MADV_PAGEOUT = 21
_KERNELS_KEPT = 192  # Enough for the lengths of short texts that come alone


def keep_fewer_kernels() -> None:
    """oneDNN and torch each keep 1,024, of about 0.4 MB, and every count of tokens has its own.

    Both read their limit once, so this must come before the model's first pass.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_KERNELS_KEPT))


def return_freed_memory() -> None:
    """Those kernels lie scattered among freed tensors, which glibc would then keep resident."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def pack_linear_layers(model: Any) -> None:
    """Does nothing unless a trial on this CPU gives the same numbers sooner."""
    import torch

    keep_fewer_kernels()
    layers: list[Any] = [
        layer
        for layer in model.modules()
        if type(layer) is torch.nn.Linear
        and _is_plain(layer.weight, torch)
        and layer.weight.numel() >= _LEAST_WEIGHTS
        and "forward" not in vars(layer)
    ]
    layers.sort(key=lambda layer: layer.weight.nbytes)
    if 0 < sum(each.weight.nbytes for each in layers) <= _MOST_BYTES and _gains(layers[-1], torch):
        for layer in layers:
            layer.forward = PackedForward(layer)
        logger.info("Running %d linear layers through oneDNN, which is faster here.", len(layers))


class PackedForward:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._packed: Any = None
        self._packed_from: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A packed tensor cannot be copied or pickled, and a copy packs its own."""
        return PackedForward, (self._layer,)

    def __call__(self, rows: Any) -> Any:
        torch, weight, bias = sys.modules["torch"], self._layer.weight, self._layer.bias
        is_plain = _is_plain(rows, torch) and _is_plain(weight, torch)
        is_usual = is_plain and rows.dtype == weight.dtype and rows.numel()
        if not is_usual or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return torch.nn.functional.linear(rows, weight, bias)
        # Packed again if the weights change. torch counts no change made through `.data`, as a
        # LoRA merge is, so a few of the values are compared too.
        version = None if weight.is_inference() else weight._version
        state = (weight.data_ptr(), version, weight.diagonal()[:_SAMPLED_WEIGHTS].tolist())
        if state != self._packed_from:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
            self._packed_from = state
            _page_out(weight)
        return torch.ops.mkldnn._linear_pointwise(rows, self._packed, bias, "none", [], "")


def _page_out(weight: Any) -> None:
    """Weights that are mapped from their file need no memory now. A read brings them back."""
    if sys.platform == "linux":
        start = weight.data_ptr() - weight.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes)
        ctypes.CDLL(None).madvise(*span, _MADV_PAGEOUT)


def _is_plain(tensor: Any, torch: Any) -> bool:
    has_kernels = tensor.dtype in (torch.float32, torch.bfloat16)
    return bool(tensor.is_cpu and has_kernels and not tensor.is_nested)


def _gains(layer: Any, torch: Any) -> bool:
    rows = torch.linspace(-1, 1, _TRIAL_ROWS * layer.in_features).reshape(_TRIAL_ROWS, -1)
    rows, packed = rows.to(layer.weight.dtype), PackedForward(layer)
    rounding = max(1e-4, 2 * torch.finfo(rows.dtype).eps)
    with torch.inference_mode():
        try:
            if not torch.allclose(packed(rows), layer(rows), rtol=rounding, atol=rounding):
                return False
        except (AttributeError, RuntimeError):  # These operators are not in every build.
            return False
        # On one thread and its own clock, which workers that load side by side cannot disturb.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return _best_seconds(packed, rows) < _best_seconds(layer, rows)
        finally:
            torch.set_num_threads(threads)


def _best_seconds(forward: Callable[[Any], Any], rows: Any) -> float:
    def seconds() -> float:
        started = time.thread_time()
        forward(rows)
        return time.thread_time() - started

    return min(seconds() for _ in range(_TRIALS))
