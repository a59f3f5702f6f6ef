"""The peers' best batch size, by measurement."""

from __future__ import annotations

import statistics
import time
from typing import Any

from benchmarks.compare.workloads import BULK, repeated
from benchmarks.peers.peer_model import Model, Setup

_CPU_SIZES = (1, 2, 4, 8, 16, 32, 64)
_GPU_SIZES = (16, 32, 64, 128, 256, 512)
_FINALISTS = 3


def search_batch_size(model: Model, setup: Setup, texts: list[str]) -> dict[str, Any]:
    """A heat for every size. The best run twice more, in opposite orders; medians decide."""
    sizes = _CPU_SIZES if setup.device == "cpu" else _GPU_SIZES
    # sentence-transformers sorts a request, so its best size shows only on a large one.
    count = max(sizes[-1], BULK // 2 if setup.task == "embedder" else 0)
    heat, *halves = (repeated(texts, 3 * count)[start::3] for start in range(3))

    def speed(part: list[str], size: int) -> float:
        started = time.perf_counter()
        model(part, size)
        return count / (time.perf_counter() - started)

    model(heat[:8], 4)
    heats = {size: speed(heat, size) for size in sizes}
    finalists = sorted(heats, key=heats.get)[-_FINALISTS:]
    speeds = {size: [heats[size], speed(halves[0], size)] for size in finalists}
    for size in reversed(finalists):
        speeds[size].append(speed(halves[1], size))
    final = {size: statistics.median(each) for size, each in speeds.items()}
    return {"best": max(final, key=final.get), "heat": heats, "final": final}
