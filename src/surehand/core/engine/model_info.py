"""What a worker reports about its model once it has loaded."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from surehand.core.acceleration.plan import AccelerationPlan
from surehand.core.devices.selection import default_workers
from surehand.core.engine.engine import Engine
from surehand.core.engine.loading import examples_of
from surehand.core.schema.answers import UnsendableAnswer, to_jsonable
from surehand.core.schema.model_schema import ModelSchema, model_schema_of
from surehand.core.schema.signature import Interface
from surehand.core.settings import Settings
from surehand.core.tasks import tasks_of

# For a handler without examples, the sample is the first of these that it accepts.
_SAMPLE_ITEMS: tuple[Any, ...] = ("Hello there!", [1, 2, 3], 1, ["Hello", "there!"], {}, b"Hello")


@dataclass(frozen=True)
class ModelInfo:
    """What a worker reports about its model once it has loaded."""

    handler: str
    device: str
    workers: int
    settings: Settings
    interface: Interface
    examples: int
    """The number of examples that the handler answered during warm-up."""
    sample: list[Any]
    """A list of one item to show in an example request. It is empty if no item is known."""
    fallback: str = ""
    """A sentence that explains why the runtime or precision differs from the settings, if so."""
    schema: ModelSchema = field(default_factory=ModelSchema)
    tasks: frozenset[str] = frozenset()
    """Those that `serves` names, for the routes of other servers' clients."""
    runtime: str = "eager"
    """The one in use, which may have been chosen at load."""

    def summary(self) -> dict[str, Any]:
        names = "handler", "device", "examples", "sample", "fallback", "runtime"
        summary = {name: getattr(self, name) for name in names}
        return {**summary, "schema": self.schema.json_schemas()}


def model_info_of(engine: Engine) -> ModelInfo:
    handler, settings = engine.handler, engine.settings
    return ModelInfo(
        type(handler).__name__,
        handler.device,
        settings.workers or default_workers(settings.device),
        settings,
        engine.signature.interface,
        len(engine.example_answers),
        _sample(engine),
        _fallback(engine),
        model_schema_of(handler, engine.signature, examples_of(handler), engine.example_answers),
        tasks_of(handler),
        "eager" if engine.fallbacks else engine.runtime,
    )


def _fallback(engine: Engine) -> str:
    reasons = "; ".join(dict.fromkeys(engine.fallbacks))
    return (
        reasons
        and f"It runs in eager float32, not in {AccelerationPlan(engine.settings)}: {reasons}."
    )


def _sample(engine: Engine) -> list[Any]:
    for example in examples_of(engine.handler):
        with suppress(Exception):  # An example may give its file as base64 text.
            if isinstance(content := engine.signature.validate_item(example), bytes):
                return [content]
        with suppress(UnsendableAnswer):
            return [to_jsonable(example)]
    for item in _SAMPLE_ITEMS:
        with suppress(Exception):
            engine.signature.validate_item(item)
            return [item]
    return []
