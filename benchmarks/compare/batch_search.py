"""Find the batch size at which the stock servers' model is fastest."""

from __future__ import annotations

import statistics
import time
from typing import Any

from benchmarks.compare.workloads import repeated
from benchmarks.peers.peer_model import Model

GPU_SIZES = (16, 32, 64, 128, 256, 512)
_SIZES_REPEATED = 3


def search_batch_size(model: Model, sizes: tuple[int, ...], items: list[str]) -> dict[str, Any]:
    """Time each size once, and the fastest twice more in opposite orders. The best median wins."""
    count = sizes[-1]
    first, second, third = (repeated(items, 3 * count)[start::3] for start in range(3))

    def speed(part: list[str], size: int) -> float:
        started = time.perf_counter()
        model(part, size)
        return count / (time.perf_counter() - started)

    model(first[:4], 4)
    once = {size: speed(first, size) for size in sizes}
    fastest = sorted(once, key=once.get)[-_SIZES_REPEATED:]
    speeds = {size: [once[size], speed(second, size)] for size in fastest}
    for size in reversed(fastest):
        speeds[size].append(speed(third, size))
    medians = {size: statistics.median(each) for size, each in speeds.items()}
    return {"best": max(medians, key=medians.get), "once": once, "medians": medians}
