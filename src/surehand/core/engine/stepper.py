"""How a handler lets the engine run its items a step at a time, and count their tokens.

A ready-made handler registers with the functions here, as a new method might collide with a user's.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import singledispatch
from typing import Any

from surehand.core.engine.hooks import as_list
from surehand.core.pieces import Usage
from surehand.core.schema.signature import defines


class Stepper:
    """Runs items a step at a time, so that they can join and leave a batch between steps.

    All its methods are called on the engine's thread, under the watchdog.
    """

    is_batched = True
    """Whether `step` takes all running items at once. If not, it is called for each alone."""
    needs_every_item = False
    """Whether no started item may be left out of a step.

    Then the host must never pause one, and items that cannot share a step wait for each other.
    """
    max_cost: float | None = None
    """The limit on the sum of the running items' costs, in place of `max_batch_cost`."""
    sends_pieces = True
    """If false, a caller who asks for a stream gets each whole answer as its one piece."""
    hook_names = ("predict", "predict", "predict")
    """What an error message calls `start`, `step` and `release`."""

    def takes(self, parameters: Mapping[str, Any]) -> bool:
        """Whether items with these arguments of `predict` run in steps, or else in `predict`."""
        return True

    def start(self, value: Any, parameters: Mapping[str, Any]) -> Any:
        """Return the state of one preprocessed item. Slow work belongs in `step`."""
        raise NotImplementedError

    def skip_pieces(self, state: Any) -> None:
        """Note that nobody streams this item, so it needs pieces only if they are its answer."""

    def step(self, states: list[Any]) -> Sequence[Any]:
        """Advance these items, and return a piece, None, `Done` or an exception for each.

        An item whose reader is behind is left out of some steps. If this raises, the items that
        have sent a piece fail, and the others are released and started again in smaller groups.
        """
        raise NotImplementedError

    def release(self, state: Any) -> None:
        """Free an item's state. This is called once for each `start` that returned."""

    def piece_of(self, answer: Any) -> Any:
        """Return the one piece to stream for an answer of `predict`, or None for all of it."""
        return None


class HookStepper(Stepper):
    """Calls a `StreamHandler`'s hooks."""

    def __init__(self, handler: Any) -> None:
        self._handler, cls = handler, type(handler)
        self.is_batched = defines(cls, "step_streams")
        hooks = "start_stream", "step_streams", "release_stream"
        start, step, release = (hook if defines(cls, hook) else "stream" for hook in hooks)
        self.hook_names = start, step, release

    def start(self, value: Any, parameters: Mapping[str, Any]) -> Any:
        return self._handler.start_stream(value, **parameters)

    def step(self, states: list[Any]) -> Sequence[Any]:
        return as_list(self._handler.step_streams(states), len(states)) or []

    def release(self, state: Any) -> None:
        self._handler.release_stream(state)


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
