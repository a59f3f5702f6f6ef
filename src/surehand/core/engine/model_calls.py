"""`surehand.call`, with which an async hook asks another model."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Callable

from surehand.core.engine.scheduler import Job
from surehand.core.errors import CallCycle, CallFailed, RequestError, UnknownModel, quote
from surehand.core.response import Response
from surehand.core.schema.answers import UnsendableAnswer, to_jsonable

CallModel = Callable[[Job, str, list[Any], dict[str, Any]], Awaitable[bytes]]
"""How a host asks a model on behalf of a job. It returns the list of answers as JSON."""

CALL_LABEL = "items[{}]"
NO_OTHER_MODELS = "no other model is served here. Put both in one store, for surehand serve"

current_job: ContextVar[tuple[Job, CallModel]] = ContextVar("current_job")


async def call(model: str, items: Iterable[Any], /, **parameters: Any) -> list[Any]:
    """Return another model's answers, as a caller would decode them from JSON.

    The call carries the current request's deadline, id and headers. If it fails, this raises a
    `RequestError` with the other model's status and code.
    """
    if not isinstance(model, str) or isinstance(items, (str, bytes, Mapping)):
        raise CallFailed("surehand.call takes a model's name and a list of items")
    if not (current := current_job.get(None)):
        raise CallFailed("surehand.call works only in an async preprocess or postprocess")
    job, call_model = current
    try:
        sent = _as_input(to_jsonable(list(items))), _as_input(to_jsonable(parameters))
    except UnsendableAnswer as error:
        raise CallFailed(f"surehand.call cannot send {error}. Convert it first") from None
    try:
        answers: list[Any] = json.loads(await call_model(job, model, *sent))
    except RequestError as error:
        # The other model has already left out what a remote caller may not be told.
        raise error.with_text(f"calling {quote(model)}: {error}") from None
    return answers


def _as_input(value: Any) -> Any:
    """A PIL image has become a `Response`, and a model takes the file's bytes."""
    if type(value) is list:
        return [_as_input(each) for each in value]
    if type(value) is dict:
        return {key: _as_input(each) for key, each in value.items()}
    return value.content if type(value) is Response else value


async def no_other_models(job: Job, model: str, items: object, parameters: object) -> bytes:
    raise UnknownModel(NO_OTHER_MODELS)


def check_no_cycle(callers: Sequence[str], model: str) -> None:
    """A cycle could deadlock, as each waiting call counts against its model's concurrency."""
    if model in callers:
        cycle = " -> ".join([*callers[callers.index(model) :], model])
        raise CallCycle(f"that is a cycle: {cycle}. Remove one of these calls")
