"""Whether this machine can gain from a runtime and a precision."""

from __future__ import annotations

import platform
from importlib.util import find_spec

import torch

from surehand.core.settings import Settings

# Without these, torch emulates the type, which is slower than float32.
_CPU_CHECKS = {
    "bfloat16": ("_is_avx512_bf16_supported", "_is_amx_tile_supported"),
    "float16": ("_is_amx_fp16_supported",),
}
_CPU_FLAGS = {
    "bfloat16": ("avx512_bf16", "amx_bf16", "bf16"),
    "float16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def obstacle(settings: Settings, device: str) -> str | None:
    runtime, precision = settings.runtime, settings.precision
    if runtime == "onnx" and not find_spec("onnxruntime"):
        return 'onnxruntime is not installed (it is in surehand\'s "onnx" extra)'
    if device != "cpu" and (runtime == "onnx" or precision == "int8"):
        return f"that runs only on a CPU, and the device is {device}"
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
