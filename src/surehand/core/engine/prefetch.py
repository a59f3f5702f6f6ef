"""Tells a ready-made handler which items are next, so that it can prepare them ahead."""

from __future__ import annotations

from collections.abc import Mapping
from functools import singledispatch
from itertools import chain, islice
from typing import Any

from surehand.core.engine.scheduler import BatchQueue, JobProgress


@singledispatch
def prefetch(handler: Any, values: list[Any], parameters: Mapping[str, Any]) -> list[object]:
    """Start work on values that `preprocess` will get soon. This may not raise or change an answer.

    Return an object for each of the first values, and at least one. The engine keeps it until
    that value is preprocessed or its job ends, so the work needs no other clean-up.

    A class opts in with `prefetch.register`, since a new method might collide with a user's.
    """
    return [None] * len(values)


@singledispatch
def sorts_by_cost(handler: Any) -> bool:
    """Whether a handler with a `cost` gains from a window of many chunks, sorted before any runs.

    If not, a window is `max_batch_size` items, and the next one is prefetched while it runs.
    """
    return True


def prefetches(handler: Any) -> bool:
    return prefetch.dispatch(type(handler)) is not prefetch.dispatch(object)


def prefetch_from(first: JobProgress, queue: BatchQueue, handler: Any, count: int) -> None:
    """Offer `count` items, from this job's next one on and then from the jobs behind it."""
    if first.prefetched:
        return
    behind = (each for each in queue.to_preprocess if each is not first and not each.prefetched)
    items = ((each, value) for each in chain([first], behind) for _, value in each.pending)
    offered = list(islice(items, count))
    taken = prefetch(handler, [value for _, value in offered], first.job.parameters)
    for (progress, _), work in reversed(list(zip(offered, taken))):
        progress.prefetched.append(work)
