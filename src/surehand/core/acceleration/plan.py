"""The speed settings of the load in progress, and a record of how they were applied.

`accelerate` finds the plan in a context variable, since the names on a handler belong to the user.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from surehand.core.acceleration import tf32
from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.core.settings import Settings

PREPARED = "surehand-prepared"
"""The subfolder of an archive's model folder that holds what `pack` exported and quantised."""

HALF_PRECISIONS = ("bfloat16", "float16")

CTRANSLATE2_HANDLERS = "That runtime is for TextGenerator, TextToText and Whisper."

MIN_BYTES_FOR_TRIAL = 4_000_000
"""A model with fewer bytes of weights is too quick for the runtime to matter."""

_UNCONVERTED = ("native", "float32", "tf32")
_PRECISIONS = {
    "eager": (*_UNCONVERTED, *HALF_PRECISIONS, "int8"),
    "compile": (*_UNCONVERTED, *HALF_PRECISIONS),
    "onnx": ("native", "float32", "int8"),
    "ctranslate2": ("native", "float32", "int8"),
}


def needs_preparing(settings: Settings) -> bool:
    return settings.runtime != "eager" or settings.precision not in _UNCONVERTED


def is_audited(settings: Settings) -> bool:
    return settings.agreement is not None and settings.precision not in ("native", "float32")


def keeps_float32(settings: Settings) -> bool:
    """`close_calls` and the audit run the float32 weights too, so only a copy may be converted."""
    return bool(settings.close_calls) or is_audited(settings)


def leaves_runtime_open(settings: Settings, is_runtime_set: bool) -> bool:
    """Whether a trial may choose the runtime."""
    return not is_runtime_set and settings.precision in ("native", "float32")


@dataclass
class AccelerationPlan:
    settings: Settings = field(default_factory=Settings)
    device: str = "cpu"
    folder: Path | None = None
    """The folder in which to look for prepared modules."""
    keeps: bool = False
    """Whether to save newly prepared modules in `folder`, as `pack` does."""
    is_runtime_set: bool = True
    """Whether the user chose the runtime. If not, a ready-made handler may choose its own."""

    chosen_runtime: str | None = field(default=None, init=False)
    """The runtime that a trial chose."""
    trials: int = field(default=0, init=False)
    """The number of modules for which runtimes were compared."""
    modules: int = field(default=0, init=False)
    """The number of modules that were passed to `accelerate`."""
    applies_precision: bool = field(default=False, init=False)
    """Whether the handler converts its own network, which covers every precision but int8."""
    generates: bool = field(default=False, init=False)
    """Whether the handler is a ready-made generator or Whisper, which take int8 and CTranslate2."""
    why_no_onnx: str | None = field(default=None, init=False)
    """Why that generator's network cannot be decoded in ONNX Runtime."""
    classifies: bool = field(default=False, init=False)
    """Whether one of those modules is a classifier that supports `close_calls`."""
    fallbacks: list[str] = field(default_factory=list, init=False)
    """The reasons why anything fell back to float32."""
    last_steps: list[Callable[[], object]] = field(default_factory=list, init=False)
    """Steps to run after `load` returns, because `load` may change the model until then."""

    def __str__(self) -> str:
        return f"runtime {self.settings.runtime} with precision {self.settings.precision}"

    def fall_back(self, problem: str) -> None:
        if problem not in self.fallbacks:
            self.fallbacks.append(problem)
            logger.warning("Falling back to float32 from %s: %s.", self, problem)

    def check_possible(self) -> None:
        """Refuse a combination of settings that no handler supports."""
        settings, choices = self.settings, _PRECISIONS[self.settings.runtime]
        if settings.precision not in choices:
            raise SetupError(f"There is no {self}. That runtime takes {', '.join(choices)}.")
        if settings.close_calls and settings.precision in _UNCONVERTED:
            raise SetupError(
                "close_calls needs precision int8, bfloat16 or float16. Set one, or remove it."
            )

    def check_honoured(self, handler: str) -> None:
        """After `load`, refuse any speed setting that the handler did not apply."""
        settings = self.settings
        is_eager = settings.runtime == "eager"
        if self.generates:
            if settings.runtime == "compile":
                raise SetupError(
                    f"{handler} cannot use {self}. It takes runtime eager, onnx or ctranslate2."
                )
        elif settings.runtime == "ctranslate2":
            raise SetupError(f"{handler} cannot use {self}. {CTRANSLATE2_HANDLERS}")
        elif self.applies_precision and not (
            self.modules or (is_eager and settings.precision != "int8")
        ):
            raise SetupError(
                f"{handler} cannot use {self}. It takes runtime eager, with precision native, "
                "float32, tf32, bfloat16 or float16."
            )
        needs_no_code = is_eager and settings.precision in ("native", "tf32")
        if not (self.modules or self.applies_precision or needs_no_code):
            raise SetupError(
                f"{handler} cannot use {self}. Remove those settings or, in a handler of your "
                "own, pass the module through surehand.accelerate in load."
            )
        if settings.close_calls and not self.classifies:
            raise SetupError(
                f"{handler} cannot use close_calls, which is for the ready-made text and image "
                "classifiers. Remove it."
            )


_current: ContextVar[AccelerationPlan] = ContextVar("plan")


def current_plan() -> AccelerationPlan:
    return _current.get(None) or AccelerationPlan()


def is_loading() -> bool:
    return _current.get(None) is not None


def after_load(step: Callable[[], object]) -> None:
    """Run `step` when the handler's `load` has returned, or now if no load is in progress."""
    if is_loading():
        current_plan().last_steps.append(step)
    else:
        step()


@contextmanager
def use_plan(plan: AccelerationPlan) -> Iterator[None]:
    """Make `plan` the current plan inside the block, and then run its `after_load` steps."""
    precision = plan.settings.precision
    if precision == "tf32" and (problem := tf32.why_no_tf32(plan.device)):
        plan.fall_back(problem)
    tf32.switch_for(precision, plan.device)
    token = _current.set(plan)
    try:
        yield
        # The setting also overrides what `load` did. Importing TorchServe's handlers turns TF32 on.
        tf32.switch_for(precision, plan.device)
        while plan.last_steps:
            plan.last_steps.pop(0)()
    finally:
        _current.reset(token)
