"""A chunk's texts dealt out among the threads, each of which takes its share through every layer.

In int8 an operator is so short that threads which share it spend much of their time waiting for
each other, and far more when the server takes a core from one of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

_LEAST_ROWS = 32  # With fewer, each thread's time goes to reading the weights.
_MOST_UNEVEN = 1.25  # The largest share, over an even one


class SideBySide:
    """Both runs stand for `unpadded.Layers`: `shared` on every thread, and `single` on one."""

    def __init__(
        self, shared: Callable[..., Any], single: Callable[..., Any], threads: int
    ) -> None:
        self._shared, self._single, self._threads = shared, single, threads
        self._pool = ThreadPoolExecutor(threads - 1, "surehand-layers")

    def __call__(self, rows: Any, slots: Any, places: Any, bias: Any) -> Sequence[torch.Tensor]:
        starts = [*slots[:, 0].tolist(), len(rows)]
        spans = _even_spans(starts, self._threads)
        if not spans:
            return list(self._shared(rows, slots, places, bias))
        first, *others = (
            (
                rows[starts[begin] : starts[end]],
                slots[begin:end] - starts[begin],
                places[starts[begin] : starts[end]] - begin * slots.shape[1],
                bias[begin:end],
            )
            for begin, end in spans
        )
        running = [self._pool.submit(self._single, *share) for share in others]
        outputs = [self._single(*first), *(each.result() for each in running)]
        return [torch.cat([each[0] for each in outputs])]


def _even_spans(starts: list[int], count: int) -> list[tuple[int, int]]:
    """Ranges of texts with about as many rows in each, or none if there is no such division."""
    even = starts[-1] / count
    if even < _LEAST_ROWS:
        return []
    texts = range(len(starts))
    cuts = [min(texts, key=lambda at: abs(starts[at] - even * n)) for n in range(count + 1)]
    spans = list(zip(cuts, cuts[1:]))
    is_even = all(0 < starts[end] - starts[begin] <= even * _MOST_UNEVEN for begin, end in spans)
    return spans if is_even else []
