"""How many threads a worker's math libraries may use."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process can keep busy. torch counts the host's, even in a container."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    # Rounded down: threads past the quota are throttled, and stall the others at each barrier.
    return max(1, int(min([cores, *_cgroup_quotas(root)])))


def _cgroup_quotas(root: Path) -> Iterator[float]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            with suppress(OSError, ValueError):  # No such file, or "max"
                words = " ".join((folder / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota / period


def limit_threads(wanted: int | None, workers: int) -> None:
    """Cap the math libraries, whether they are imported yet or not."""
    threads = wanted or max(1, usable_cores() // workers)
    if not wanted and ("OMP_NUM_THREADS" in os.environ or threads == os.cpu_count()):
        return  # The person's own choice, or torch's, which leaves out hyperthreads.
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
