"""How a ready-made handler lets the engine run its items a step at a time, and count tokens.

A class opts in by registering with these functions, since a new method might collide with a user's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import singledispatch
from typing import Any

from surehand.core.pieces import Usage


class Stepper:
    """Runs items a step at a time, so that they can join and leave a batch between steps.

    All its methods are called on the engine's thread, under the watchdog.
    """

    is_batched = True
    """Whether `step` takes all running items at once. If not, it is called for each alone."""
    max_cost: float | None = None
    """The limit on the sum of the running items' costs, in place of `max_batch_cost`."""
    sends_pieces = True
    """If false, a caller who asks for a stream gets each whole answer as its one piece."""

    def takes(self, parameters: Mapping[str, Any]) -> bool:
        """Whether items with these arguments of `predict` run in steps, or else in `predict`."""
        return True

    def start(self, value: Any, parameters: Mapping[str, Any]) -> Any:
        """Return the state of one preprocessed item. Slow work belongs in `step`."""
        raise NotImplementedError

    def step(self, states: list[Any]) -> Sequence[Any]:
        """Advance these items, and return a piece, None, `Done` or an exception for each.

        An item whose reader is behind is left out of some steps. If this raises, the items that
        have sent a piece fail, and the others are released, started again, and stepped alone.
        """
        raise NotImplementedError

    def release(self, state: Any) -> None:
        """Free an item's state. This is called once for each `start` that returned."""

    def piece_of(self, answer: Any) -> Any:
        """Return the one piece to stream for an answer of `predict`, or None for all of it."""
        return None


@singledispatch
def stepper_of(handler: Any) -> Stepper | None:
    """Return the loaded handler's stepper, or None if all its items go to `predict`."""
    return None


@singledispatch
def usage_of(handler: Any, value: Any, answer: Any) -> Usage | None:
    """Count the tokens of a preprocessed item, and of the answer that `predict` gave for it.

    This is called only for a request that asks for usage.
    """
    return None
