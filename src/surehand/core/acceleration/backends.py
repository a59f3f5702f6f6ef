"""Checks, prepares and loads each combination of runtime and precision."""

from __future__ import annotations

import copy
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from surehand.core.acceleration import int8, onnx_export
from surehand.core.acceleration.attention_interface import LibraryLayers
from surehand.core.acceleration.bert_layers import BertLayers
from surehand.core.acceleration.onnx_export import Run, Tensors
from surehand.core.acceleration.packed_linear import pack_linear_layers
from surehand.core.acceleration.plan import HALF_PRECISIONS
from surehand.core.acceleration.tf32 import why_no_tf32
from surehand.core.settings import Settings

# Without these CPU features, torch emulates the type, which is slower than float32. Older versions
# of torch report them only through the private functions in _CPU_CHECKS.
_CPU_CHECKS = {
    "bfloat16": ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
    "float16": ("_is_amx_fp16_supported",),
}
_CPU_FLAGS = {
    "bfloat16": ("avx512_bf16", "amx_bf16", "bf16"),
    "float16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}

_INT8_LAYERS, _COMPILE_CACHE = "int8.pt", "kernels.bin"

_MIN_ROWS_PER_THREAD = 32  # With fewer, a thread spends most of its time reading the weights.
_MAX_IMBALANCE = 1.25  # The largest shard may be this many times the size of an even one.


def unsupported_reason(settings: Settings, device: str) -> str | None:
    """Return why this machine cannot gain from the runtime and precision, or None if it can."""
    runtime, precision = settings.runtime, settings.precision
    if runtime == "onnx" and not find_spec("onnxruntime"):
        return 'onnxruntime is not installed (it is in surehand\'s "onnx" extra)'
    if runtime == "ctranslate2" and not find_spec("ctranslate2"):
        return 'ctranslate2 is not installed (it is in surehand\'s "ctranslate2" extra)'
    if device != "cpu" and (runtime in ("onnx", "ctranslate2") or precision == "int8"):
        return f"that runs only on a CPU, and the device is {device}"
    if precision == "tf32":
        return why_no_tf32(device)
    if device == "cpu" and precision in _CPU_FLAGS and not _cpu_has(precision):
        return f"this CPU has no {precision} instructions"
    if (runtime, precision) == ("eager", "int8") and platform.machine() not in ("x86_64", "AMD64"):
        return "torch's int8 layers need an x86 CPU (runtime onnx does not)"
    is_cuda_bfloat16 = device.startswith("cuda") and precision == "bfloat16"
    if is_cuda_bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        return "this GPU has no bfloat16 instructions"
    return None


def _cpu_has(precision: str) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return any(map(torch.cpu.get_capabilities().get, _CPU_FLAGS[precision]))
    return any(getattr(torch.cpu, name, bool)() for name in _CPU_CHECKS[precision])


def weights_dtype(module: torch.nn.Module) -> torch.dtype | None:
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), None)


def prepare(module: torch.nn.Module, example: Tensors, settings: Settings, folder: Path) -> None:
    """Export and quantise the module into `folder`. The files work on any machine."""
    if settings.precision == "int8":
        factors = int8.smoothing_factors(module, example)
        module = int8.smoothed(module, factors)
    if settings.runtime == "onnx":
        onnx_export.export(module, example, settings.precision, folder)
    elif settings.precision == "int8":
        torch.save((int8.quantise_layers(module), factors), folder / _INT8_LAYERS)


def load(module: torch.nn.Module, settings: Settings, folder: Path) -> Run:
    """Return a function that runs the module, using the files that `prepare` wrote."""
    if settings.runtime == "onnx":
        threads = torch.get_num_threads()
        multithreaded = onnx_export.open_graph(module, folder, threads)
        is_encoder = isinstance(getattr(module, "module", None), (BertLayers, LibraryLayers))
        if is_encoder and settings.precision == "int8" and threads > 1:
            single_threaded = onnx_export.open_graph(module, folder, 1)
            return _DataParallelRun(multithreaded, single_threaded, threads)
        return multithreaded
    if settings.precision == "int8":
        return int8.with_int8_layers(module, *torch.load(folder / _INT8_LAYERS, weights_only=True))
    if settings.precision in HALF_PRECISIONS:
        dtype = getattr(torch, settings.precision)
        module = module if weights_dtype(module) == dtype else HalfPrecision(module, dtype)
    if (settings.runtime, settings.precision) == ("eager", "bfloat16"):
        pack_linear_layers(module)
    if settings.runtime == "eager":
        return module
    if (folder / _COMPILE_CACHE).exists() and hasattr(torch.compiler, "load_cache_artifacts"):
        torch.compiler.load_cache_artifacts((folder / _COMPILE_CACHE).read_bytes())
    # Every module enters through the same `forward`, so they would share torch's limit on
    # recompiles, and those past it would run eagerly.
    options: dict[str, Any] = {"isolate_recompiles": True} if torch.__version__ >= "2.13" else {}
    return torch.compile(module, dynamic=True, **options)


def save_compile_cache(settings: Settings, folder: Path) -> None:
    """Save the compiled kernels. torch reuses them only on the same version and processor type."""
    can_save = settings.runtime == "compile" and hasattr(torch.compiler, "save_cache_artifacts")
    if can_save and (saved := torch.compiler.save_cache_artifacts()):
        (folder / _COMPILE_CACHE).write_bytes(saved[0])


class HalfPrecision(torch.nn.Module):
    """A half-precision copy of a module that takes and returns float32."""

    def __init__(self, module: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        # With these in its memo, deepcopy makes no second set of float32 weights.
        converted: dict[int, Any] = {
            id(each): torch.nn.Parameter(each.detach().to(dtype), each.requires_grad)
            for each in module.parameters()
            if type(each) is torch.nn.Parameter and each.is_floating_point()
        }
        with torch.no_grad():  # Otherwise a copy of TorchScript keeps the original, for gradients.
            self.clone, self.dtype = copy.deepcopy(module, converted).to(dtype), dtype

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        return _cast(self.clone(*_cast(tensors, self.dtype)), torch.float32)


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return [each.to(dtype) if each.is_floating_point() else each for each in tensors]


class _DataParallelRun:
    """Splits a chunk's texts among threads, each of which runs its shard through every layer.

    An int8 operator is so short that threads which share it spend much of their time waiting for
    each other, above all when another process takes one of their cores.

    Both functions run unpadded layers. `multithreaded` takes the chunks that do not split evenly.
    """

    def __init__(
        self, multithreaded: Callable[..., Any], single_threaded: Callable[..., Any], threads: int
    ) -> None:
        self._multithreaded, self._single_threaded, self._threads = (
            multithreaded,
            single_threaded,
            threads,
        )
        self._pool = ThreadPoolExecutor(threads - 1, "surehand-layers")

    def __call__(self, rows: Any, slots: Any, positions: Any, bias: Any, *shared: Any) -> Tensors:
        starts = [*slots[:, 0].tolist(), len(rows)]
        spans = _even_spans(starts, self._threads)
        if not spans:
            return list(self._multithreaded(rows, slots, positions, bias, *shared))
        first, *others = (
            (
                rows[starts[begin] : starts[end]],
                slots[begin:end] - starts[begin],
                positions[starts[begin] : starts[end]] - begin * slots.shape[1],
                bias[begin:end],
                *shared,
            )
            for begin, end in spans
        )
        running = [self._pool.submit(self._single_threaded, *shard) for shard in others]
        outputs = [self._single_threaded(*first), *(each.result() for each in running)]
        return [torch.cat([each[0] for each in outputs])]


def _even_spans(starts: list[int], count: int) -> list[tuple[int, int]]:
    """Split the texts into `count` ranges with about equal rows, or return [] if that fails."""
    even = starts[-1] / count
    if even < _MIN_ROWS_PER_THREAD:
        return []
    texts = range(len(starts))
    cuts = [min(texts, key=lambda at: abs(starts[at] - even * n)) for n in range(count + 1)]
    spans = list(zip(cuts, cuts[1:]))
    is_even = all(0 < starts[end] - starts[begin] <= even * _MAX_IMBALANCE for begin, end in spans)
    return spans if is_even else []
