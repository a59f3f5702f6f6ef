"""A worker's cores and memory: how much it may use, and recovery when memory runs out."""

from __future__ import annotations

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)

_OUT_OF_MEMORY_TYPES = {"MemoryError", "OutOfMemoryError", "ResourceExhaustedError"}
# torch's CPU and MPS allocators, cuBLAS, cuDNN, XLA and ONNX Runtime raise a general error when
# memory runs out, so its text is the only signal.
_OUT_OF_MEMORY_TEXT = re.compile(
    r"out of memory|can't allocate memory|not enough memory|failed to allocate"
    r"|_ALLOC_FAILED|RESOURCE_EXHAUSTED|std::bad_alloc",
    re.IGNORECASE,
)


def usable_cores(root: Path = Path("/")) -> int:
    """Count the cores that this process may use. In a container, torch counts the host's."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    limits = _cgroup_limits(root, "cpu", v1=["cfs_quota_us", "cfs_period_us"])
    # The quota is rounded down, because a throttled thread stalls all the others.
    return max(1, min([cores, *(quota // period for quota, period in limits)]))


def usable_memory(root: Path = Path("/")) -> int:
    """Return the memory limit of this machine or container in bytes, including what is in use."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _cgroup_limits(root, "memory", v1=["limit_in_bytes"])
    return min([installed, *(numbers[0] for numbers in limits)])


def private_memory() -> int:
    """Return the bytes that this process holds, apart from mapped files. Only Linux tells them."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    except OSError:
        return 0
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _cgroup_limits(root: Path, controller: str, v1: list[str]) -> Iterator[list[int]]:
    """Yield the numbers in each limit on this process's cgroup and on its ancestors.

    `v1` names the limit's files in cgroup v1. In v2 the file is always `CONTROLLER.max`.
    """
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        files = [f"{controller}.{name}" for name in (v1 if controllers else ["max"])]
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            with suppress(OSError, ValueError):  # The file is missing, or it says "max".
                words = " ".join((folder / name).read_text() for name in files).split()
                if min(numbers := [int(word) for word in words]) > 0:
                    yield numbers


def limit_threads(wanted: int | None, workers: int) -> None:
    """Limit the math libraries' threads, whether or not they have been imported yet."""
    threads = wanted or max(1, usable_cores() // workers)
    if not wanted and ("OMP_NUM_THREADS" in os.environ or threads == os.cpu_count()):
        return  # Keep the user's choice, or torch's default, which leaves out hyperthreads.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)


def without_gradients() -> AbstractContextManager[object]:
    torch = sys.modules.get("torch")
    return torch.inference_mode() if torch else nullcontext()


def is_out_of_memory(error: BaseException) -> bool:
    return any(
        each is not None and _reports_out_of_memory(each) for each in (error, error.__cause__)
    )


def _reports_out_of_memory(error: BaseException) -> bool:
    if any(cls.__name__ in _OUT_OF_MEMORY_TYPES for cls in type(error).__mro__):
        return True
    is_native = isinstance(error, RuntimeError) or type(error).__module__.startswith("onnxruntime")
    return is_native and any(
        _OUT_OF_MEMORY_TEXT.search(text) for text in error.args if isinstance(text, str)
    )


def release_memory() -> None:
    gc.collect()
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
