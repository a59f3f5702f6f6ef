"""The cores and memory that this process may use, which in a container are not the host's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process can keep busy. torch counts the host's, even in a container."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    limits = _cgroup_limits(root, "cpu", v1=["cfs_quota_us", "cfs_period_us"])
    # Rounded down: threads past the quota are throttled, and stall the others at each barrier.
    return max(1, min([cores, *(quota // period for quota, period in limits)]))


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes that this process and its neighbours may hold in all, whether free now or not."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = _cgroup_limits(root, "memory", v1=["limit_in_bytes"])
    return min([installed, *(numbers[0] for numbers in limits)])


def _cgroup_limits(root: Path, controller: str, v1: list[str]) -> Iterator[list[int]]:
    """The numbers of each limit on this process's group and its ancestors. In v2 it is `max`."""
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
            with suppress(OSError, ValueError):  # No such file, or "max"
                words = " ".join((folder / name).read_text() for name in files).split()
                if min(numbers := [int(word) for word in words]) > 0:
                    yield numbers
