"""What a worker says of itself once it has loaded."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from surehand.core.acceleration.plan import AccelerationPlan
from surehand.core.devices.selection import default_workers
from surehand.core.engine.engine import Engine
from surehand.core.engine.loading import examples_of
from surehand.core.schema.answers import UnsendableAnswer, to_jsonable
from surehand.core.schema.signature import Interface
from surehand.core.settings import Settings

# Tried in turn on a handler without examples, to find a request that its annotation accepts.
_STAND_INS: tuple[Any, ...] = ("Hello there!", [1, 2, 3], 1, ["Hello", "there!"], {}, b"Hello")


@dataclass(frozen=True)
class ModelInfo:
    handler: str
    device: str
    workers: int
    settings: Settings
    interface: Interface
    examples: int
    """How many it answered in warming up."""
    sample: list[Any]
    """One item to show in a first request, or none if none is known."""
    fallback: str = ""
    """A sentence, if the model does not run in the runtime and precision of its settings."""

    def summary(self) -> dict[str, Any]:
        names = "handler", "device", "examples", "sample", "fallback"
        return {name: getattr(self, name) for name in names}


def model_info_of(engine: Engine) -> ModelInfo:
    handler, settings = engine.handler, engine.settings
    return ModelInfo(
        type(handler).__name__,
        handler.device,
        settings.workers or default_workers(settings.device),
        settings,
        engine.signature.interface,
        0 if engine.signature.required else len(examples_of(handler)),
        _sample(engine),
        _fallback(engine),
    )


def _fallback(engine: Engine) -> str:
    reasons = "; ".join(dict.fromkeys(engine.fallbacks))
    return (
        reasons
        and f"It runs in eager float32, not in {AccelerationPlan(engine.settings)}: {reasons}."
    )


def _sample(engine: Engine) -> list[Any]:
    for example in examples_of(engine.handler):
        with suppress(UnsendableAnswer):
            return [to_jsonable(example)]
    for stand_in in _STAND_INS:
        with suppress(Exception):
            engine.signature.validate_item(stand_in)
            return [stand_in]
    return []
