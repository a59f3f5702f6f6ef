"""The speed settings of the load in progress, and a record of how they were applied.

`accelerate` finds the plan in a context variable, since the names on a handler belong to the user.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.core.settings import Settings

PREPARED = "surehand-prepared"
"""The subfolder of an archive's model folder that holds what `pack` exported and quantised."""

_PRECISIONS = {
    "eager": ("native", "float32", "bfloat16", "float16", "int8"),
    "compile": ("native", "float32", "bfloat16", "float16"),
    "onnx": ("native", "float32", "int8"),
}


class AccelerationUnsupported(SetupError):
    """A runtime or precision is set, but the handler passes no module through `accelerate`."""


def needs_preparing(settings: Settings) -> bool:
    return settings.runtime != "eager" or settings.precision not in ("native", "float32")


@dataclass
class AccelerationPlan:
    settings: Settings = field(default_factory=Settings)
    device: str = "cpu"
    folder: Path | None = None
    """The folder in which to look for prepared modules."""
    keeps: bool = False
    """Whether to save newly prepared modules in `folder`, as `pack` does."""

    modules: int = field(default=0, init=False)
    """The number of modules that were passed to `accelerate`."""
    classifies: bool = field(default=False, init=False)
    """Whether one of those modules is a classifier that supports `close_calls`."""
    fallbacks: list[str] = field(default_factory=list, init=False)
    """For each module that fell back to float32, the reason why."""
    last_steps: list[Callable[[], None]] = field(default_factory=list, init=False)
    """Steps to run after `load` returns, because `load` may change the model until then."""

    def __str__(self) -> str:
        return f"runtime {self.settings.runtime} with precision {self.settings.precision}"

    def check_possible(self) -> None:
        """Refuse a combination of settings that no handler supports."""
        settings, choices = self.settings, _PRECISIONS[self.settings.runtime]
        if settings.precision not in choices:
            raise SetupError(f"There is no {self}. That runtime takes {', '.join(choices)}.")
        if settings.close_calls and settings.precision in ("native", "float32"):
            raise SetupError(
                "close_calls needs precision int8, bfloat16 or float16. Set one, or remove it."
            )

    def check_honoured(self, handler: str) -> None:
        """After `load`, refuse any speed setting that the handler did not apply."""
        settings = self.settings
        if not self.modules and (settings.runtime, settings.precision) != ("eager", "native"):
            raise AccelerationUnsupported(
                f"{handler} cannot use {self}. Remove those settings or, in a handler of your "
                "own, pass the module through surehand.accelerate in load."
            )
        if settings.close_calls and not self.classifies:
            raise SetupError(
                f"{handler} cannot use close_calls, which is for the ready-made text classifiers. "
                "Remove it."
            )


_current: ContextVar[AccelerationPlan] = ContextVar("plan")


def current_plan() -> AccelerationPlan:
    return _current.get(None) or AccelerationPlan()


def is_loading() -> bool:
    return _current.get(None) is not None


def after_load(step: Callable[[], None]) -> None:
    """Run `step` when the handler's `load` has returned, or now if no load is in progress."""
    if is_loading():
        current_plan().last_steps.append(step)
    else:
        step()


@contextmanager
def use_plan(plan: AccelerationPlan) -> Iterator[None]:
    """Make `plan` the current plan inside the block, and then run its `after_load` steps."""
    token = _current.set(plan)
    try:
        yield
        while plan.last_steps:
            plan.last_steps.pop(0)()
    finally:
        _current.reset(token)
