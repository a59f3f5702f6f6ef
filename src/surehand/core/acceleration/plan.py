"""What a load was asked for, where `accelerate` can find it without a name on the handler."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from surehand.core.errors import SetupError
from surehand.core.settings import Settings

PREPARED = "surehand-prepared"
"""The folder, in an archive's model folder, of what `pack` exported and quantised."""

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
    """Where prepared modules are looked for."""
    keeps: bool = False
    """Whether to leave in `folder` what is not there yet."""

    modules: int = field(default=0, init=False)
    """How many went through `accelerate`."""
    classifies: bool = field(default=False, init=False)
    """Whether one of them can run its close calls again."""
    fallbacks: list[str] = field(default_factory=list, init=False)
    """For each that runs in float32 after all, the reason."""
    last_steps: list[Callable[[], None]] = field(default_factory=list, init=False)
    """For when `load` has returned, since until then it may still change the model."""

    def __str__(self) -> str:
        return f"runtime {self.settings.runtime} with precision {self.settings.precision}"

    def check_possible(self) -> None:
        settings, choices = self.settings, _PRECISIONS[self.settings.runtime]
        if settings.precision not in choices:
            raise SetupError(f"There is no {self}. That runtime takes {', '.join(choices)}.")
        if settings.close_calls and settings.precision in ("native", "float32"):
            raise SetupError(
                "close_calls needs precision int8, bfloat16 or float16. Set one, or remove it."
            )

    def check_honoured(self, handler: str) -> None:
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
    if is_loading():
        current_plan().last_steps.append(step)
    else:
        step()


@contextmanager
def following(plan: AccelerationPlan) -> Iterator[None]:
    token = _current.set(plan)
    try:
        yield
        while plan.last_steps:
            plan.last_steps.pop(0)()
    finally:
        _current.reset(token)
