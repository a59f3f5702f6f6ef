"""Runs a handler's examples, which have no headers and no other model to call."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from typing import Any

from surehand.core.engine.engine import Engine
from surehand.core.engine.observer import Observer
from surehand.core.engine.scheduler import Job
from surehand.core.errors import RequestError, SetupError, UnknownModel
from surehand.core.logs import logger
from surehand.core.telemetry import Metric

_WITHOUT_HEADERS = ". Examples have no headers. Skip the lookup when request.id is empty."


def run_examples(engine: Engine, examples: list[Any]) -> None:
    """Raise `SetupError` if they fail, unless that is for want of what only a request has."""
    # An async hook that never returns would keep the load from ever ending.
    seconds = engine.settings.timeout if engine.signature.async_hooks else math.inf
    job = Job(examples, deadline=time.monotonic() + seconds, item_label="examples[{}]")
    usual = engine.observer, engine.call_model
    engine.observer, engine.call_model = _UntimedPredict(job), _refuse_call
    engine.run([job])
    engine.observer, engine.call_model = usual
    error, takes_request = job.error, bool(engine.signature.request_arguments)
    if not error:
        engine.example_answers = job.answers
    elif isinstance(error, UnknownModel):
        logger.warning("The warm-up stopped early. %s", error)
    elif takes_request and error.status < 500 and _are_valid(examples, engine):
        logger.warning("The warm-up stopped early, because it has no headers. %s", error)
    else:
        failed = f"{type(engine.handler).__name__} failed on its own examples"
        advice = _WITHOUT_HEADERS if takes_request and error.status >= 500 else ""
        failure = SetupError(f"{failed}: {error}{advice}")
        failure.public_text = error.public_text and f"{failed}: {error.public_text}"
        raise failure


@dataclass
class _UntimedPredict(Observer):
    """Moves the deadline, because a first `predict` may take any time to compile."""

    job: Job

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        if metric is Metric.MODEL_SECONDS:
            self.job.deadline += value


async def _refuse_call(*_: object) -> bytes:
    # The engine would log a status of 500 or more as a fault.
    raise UnknownModel("examples cannot call other models", status=424)


def _are_valid(examples: list[Any], engine: Engine) -> bool:
    try:
        for example in examples:
            engine.signature.validate_item(example)
    except RequestError:
        return False
    return True
