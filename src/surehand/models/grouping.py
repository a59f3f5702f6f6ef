"""Running a chunk whose items cannot all share one pass through the model."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Callable, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def in_groups(
    run: Callable[[list[_Item]], Iterable[_Result]],
    items: Sequence[_Item],
    keys: Iterable[Hashable],
) -> list[_Result]:
    """Call `run` on each set of items with equal keys. The results are in the items' order."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    results: dict[int, _Result] = {}
    for positions in groups.values():
        results.update(zip(positions, run([items[position] for position in positions])))
    return [results[position] for position in range(len(items))]
