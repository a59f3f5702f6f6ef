"""Chooses a worker's device."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from surehand.core.errors import SetupError
from surehand.core.logs import logger

# One of these exists with a driver for NVIDIA, NVIDIA Jetson, AMD, or any GPU under WSL.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/nvhost-ctrl", "/dev/nvmap", "/dev/kfd", "/dev/dxg")


def _torch_if_useful() -> Any:
    """Return torch, or None if it is not yet imported and there can be no GPU.

    Importing torch takes seconds and 200 MB, which a model that does not use it should not pay.
    """
    if "torch" not in sys.modules:
        has_driver = sys.platform == "darwin" or any(Path(each).exists() for each in _DRIVER_FILES)
        if not has_driver or not find_spec("torch"):
            return None
    import torch

    return torch


def count_gpus() -> int:
    torch = _torch_if_useful()
    return int(torch.cuda.device_count()) if torch and torch.cuda.is_available() else 0


def rotates(device: str) -> bool:
    """Whether workers with this `device` setting take the GPUs in turn."""
    return device in ("auto", "cuda")


def default_workers(device: str) -> int:
    return max(1, count_gpus()) if rotates(device) else 1


def usable_device_ids(device: str, ids: Sequence[int]) -> Sequence[int]:
    """Return a config's `deviceIds` if they apply. Like TorchServe, drop all if one is absent."""
    if not (ids and rotates(device)):
        return ()
    if absent := [each for each in ids if each >= count_gpus()]:
        logger.warning("Not using deviceIds: there is no cuda:%d here.", absent[0])
        return ()
    return ids


def choose_device(wanted: str, slot: int | None) -> str:
    """Choose the device for the setting `wanted`, and make it the target of a bare `.cuda()`.

    `slot` is the worker's number, and workers take the visible GPUs in rotation. None means that
    the server gave this worker no GPU.
    """
    if wanted == "cpu":
        return wanted
    gpus = count_gpus()
    if wanted == "mps" or (wanted == "auto" and not gpus):
        torch = _torch_if_useful()
        if torch and torch.backends.mps.is_available():
            return "mps"
        if wanted == "mps":
            raise SetupError("device is mps, but there is no Apple GPU here. Set device to cpu.")
    if wanted == "auto" and (not gpus or slot is None):
        reason = "the server gave this worker no GPU" if gpus else _why_no_gpu()
        logger.info("Using the CPU: %s.", reason)
        return "cpu"
    if not gpus:
        raise SetupError(f"device is {wanted}, but {_why_no_gpu()}. Set device to auto or cpu.")
    index = int(wanted.partition(":")[2] or (slot or 0) % gpus)
    if index >= gpus:
        raise SetupError(f"device is {wanted}, but the last visible GPU is cuda:{gpus - 1}.")
    make_current(f"cuda:{index}")
    return f"cuda:{index}"


def make_current(device: str) -> None:
    """Make a GPU the current one. CUDA keeps this choice for each thread."""
    if device.startswith("cuda:"):
        sys.modules["torch"].cuda.set_device(int(device.partition(":")[2]))


def _why_no_gpu() -> str:
    torch = _torch_if_useful()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if torch and not torch.backends.cuda.is_built():
        return "this build of torch has no CUDA"
    return "no GPU is visible"
