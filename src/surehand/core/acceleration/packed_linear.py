"""Faster float32 and bfloat16 linear layers on a CPU, with their weights packed once for oneDNN.

torch passes these layers to a BLAS that rearranges the weights on every call, which takes most of
the time for a short text. torch has no public API for packed weights, so this module calls its
private mkldnn operators, after a trial shows that they work and are faster.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import time
from typing import Any, Callable

from surehand.core.logs import logger

MIN_PACKED_WEIGHTS = 2**16  # For a smaller layer, the call costs more than it saves.
_MAX_BYTES = 2**29  # Packed weights are a second copy, so larger models are not packed.
_TYPICAL_ROWS = 64
_TRIAL_ROWS = 24  # This is a short text, for which packing matters most.
_TRIALS = 7
_SAMPLED_WEIGHTS = 8
_MADV_PAGEOUT = 21
_KERNEL_CACHE_SIZE = 192  # This is enough for every length of a single short text.


def limit_kernel_caches() -> None:
    """Shrink the kernel caches of oneDNN and torch. Call this before the model's first pass.

    By default each keeps 1,024 kernels of about 0.4 MB, and every token count has its own kernel.
    Both libraries read their limit only once.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_KERNEL_CACHE_SIZE))


def trim_heap() -> None:
    """Return freed memory to the system. Cached kernels fragment the heap, so glibc keeps it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def pack_linear_layers(model: Any) -> None:
    """Pack the model's linear layers, if a trial on this CPU gives the same numbers faster."""
    import torch

    limit_kernel_caches()
    layers: list[Any] = [
        layer
        for layer in model.modules()
        if type(layer) is torch.nn.Linear
        and _is_plain(layer.weight, torch)
        and layer.weight.numel() >= MIN_PACKED_WEIGHTS
        and "forward" not in vars(layer)
    ]
    layers.sort(key=lambda layer: layer.weight.nbytes)
    if 0 < sum(each.weight.nbytes for each in layers) <= _MAX_BYTES and _packing_is_faster(
        layers[-1], torch
    ):
        for layer in layers:
            layer.forward = PackedForward(layer)
        logger.info("Running the linear layers through oneDNN, which is faster here.")


def release_weights(model: Any) -> None:
    """Free what torch holds of the linear layers, for a model that another runtime has copied."""
    for layer in model.modules():
        if isinstance(vars(layer).get("forward"), PackedForward):
            del layer.forward
        if type(layer) is sys.modules["torch"].nn.Linear:
            _page_out(layer.weight)
    trim_heap()


class PackedForward:
    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._packed: Any = None
        self._packed_from: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the packed tensor, which cannot be pickled. A copy packs its own."""
        return PackedForward, (self._layer,)

    def __call__(self, rows: Any) -> Any:
        torch, weight, bias = sys.modules["torch"], self._layer.weight, self._layer.bias
        is_plain = _is_plain(rows, torch) and _is_plain(weight, torch)
        is_supported = is_plain and rows.dtype == weight.dtype and rows.numel()
        if not is_supported or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
            return torch.nn.functional.linear(rows, weight, bias)
        # Pack again if the weights have changed. torch's version counter misses changes made
        # through `.data`, such as a LoRA merge, so a few of the values are compared too.
        version = None if weight.is_inference() else weight._version
        state = (weight.data_ptr(), version, weight.diagonal()[:_SAMPLED_WEIGHTS].tolist())
        if state != self._packed_from:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)
            self._packed_from = state
            _page_out(weight)
        return torch.ops.mkldnn._linear_pointwise(rows, self._packed, bias, "none", [], "")


def _page_out(weight: Any) -> None:
    """Release the memory of weights that are mapped from a file. Reading them loads them again."""
    if sys.platform == "linux":
        start = weight.data_ptr() - weight.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(start), ctypes.c_size_t(weight.nbytes)
        ctypes.CDLL(None).madvise(*span, _MADV_PAGEOUT)


def _is_plain(tensor: Any, torch: Any) -> bool:
    has_kernels = tensor.dtype in (torch.float32, torch.bfloat16)
    return bool(tensor.is_cpu and has_kernels and not tensor.is_nested)


def _packing_is_faster(layer: Any, torch: Any) -> bool:
    rows = torch.linspace(-1, 1, _TRIAL_ROWS * layer.in_features).reshape(_TRIAL_ROWS, -1)
    return is_faster(PackedForward(layer), layer, rows.to(layer.weight.dtype))


def is_faster(packed: Callable[[Any], Any], layer: Callable[[Any], Any], rows: Any) -> bool:
    """Return whether `packed` gives the numbers that `layer` gives for these rows, but sooner."""
    import torch

    rounding = max(1e-4, 2 * torch.finfo(rows.dtype).eps)
    with torch.inference_mode():
        try:
            if not torch.allclose(packed(rows), layer(rows), rtol=rounding, atol=rounding):
                return False
        except (AttributeError, RuntimeError):  # These operators are not in every build.
            return False
        # Measure one thread's CPU time, which other workers that are loading cannot disturb.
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
