"""Switches TF32, in which NVIDIA's GPUs multiply float32 numbers faster, with a 10-bit fraction.

torch's switches apply to the whole process. By default, TF32 is on for convolutions and recurrent
layers, and off for matrix products.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_FIRST_CAPABILITY = (8, 0)  # This is Ampere.

_worker_switches = ExitStack()


def why_no_tf32(device: str) -> str | None:
    if not device.startswith("cuda"):
        return f"TF32 needs an NVIDIA GPU, and the device is {device}"
    import torch

    has_tf32 = torch.cuda.get_device_capability(device) >= _FIRST_CAPABILITY
    return None if has_tf32 else "this GPU has no TF32 instructions"


def switch_for(precision: str, device: str) -> None:
    """Turn TF32 on for the precision tf32 and off for float32. Others leave torch's switches."""
    _worker_switches.close()  # With `Client`, this process may have loaded another model before.
    if precision in ("tf32", "float32") and device.startswith("cuda"):
        _worker_switches.callback(_switch(precision == "tf32"))


@contextmanager
def full_float32() -> Iterator[None]:
    """Turn TF32 off inside the block, whoever turned it on, so that a comparison can be strict."""
    restore = _switch(False)
    try:
        yield
    finally:
        restore()


def _switch(is_on: bool) -> Callable[[], None]:
    """Set every switch, and return a function that restores them."""
    import torch

    backends: Any = torch.backends
    undo = ExitStack()
    # torch 2.9 added a switch for each operator. They must agree with the older two, or reading
    # those raises an error. Setting an older one sets newer ones too, so it is restored first.
    operators: list[Any] = []
    if hasattr(backends, "fp32_precision"):
        cudnn, onednn = backends.cudnn, backends.mkldnn
        operators = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, onednn.matmul, onednn.conv]
    for each in operators:
        undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
    torch.set_float32_matmul_precision("high" if is_on else "highest")
    backends.cudnn.allow_tf32 = is_on
    for each in operators:
        each.fp32_precision = "tf32" if is_on else "ieee"
    return undo.close
