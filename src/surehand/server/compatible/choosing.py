"""Choosing the model that answers a request, by the task and the name in the body."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from surehand.core.errors import InvalidInput, NotFound, SetupError, quote
from surehand.server.dialects import list_names
from surehand.server.registry import ModelRegistry, ServedModel

_READY_MADE = {
    "chat": "a text generator that has a chat template",
    "completions": "a text generator or a text-to-text model",
    "embeddings": "an embedding model",
    "rerank": "a reranker",
    "transcriptions": "a speech recognition model",
}


def candidates(registry: ModelRegistry, task: str) -> list[ServedModel]:
    """Return the models that do a task, or else those that may once they have loaded.

    If there is none, raise a 503 or a 404.
    """
    if found := [model for model in registry.models.values() if _does(model, task)]:
        return found
    if on_demand := [model for model in _not_loaded(registry) if model.pool.ready]:
        return on_demand
    for model in _not_loaded(registry):
        model.pool.check_capacity()
    served = [each for each in _READY_MADE if any(_does(m, each) for m in registry.models.values())]
    others = f", only {' and '.join(served)}" if served else ""
    raise NotFound(f"no model of this server does {task}{others}. {_cure(task)}")


async def choose(registry: ModelRegistry, task: str, name: Any) -> ServedModel:
    """`name` is NAME or NAME/VERSION. If only one model does the task, it may be any other."""
    if not isinstance(name, str | None):
        raise InvalidInput('"model" must be the name of a model, as text')
    base, _, version = (name or "").partition("/")
    fitting = [model for model in candidates(registry, task) if model.is_default]
    if model := registry.find(base, version or None):
        if model in _not_loaded(registry) and model.pool.ready:  # Only a worker knows its tasks.
            with suppress(SetupError):
                await registry.load(model)
        if _does(model, task) or model in _not_loaded(registry):  # The latter answers 503.
            return model
        advice = f"{_choices(fitting, task)}. {_cure(task)}"
        raise InvalidInput(f"model {quote(name)} does not do {task}. {advice}")
    # A model that has never been loaded may do the task too.
    untried = [each for each in _not_loaded(registry) if each.is_default and each.pool.ready]
    if len(fitting) == 1 and not registry.find(base) and {*untried} <= {*fitting}:
        if not _does(fitting[0], task):
            return await choose(registry, task, fitting[0].source.name)
        for model in _not_loaded(registry):
            # A model that is still loading may turn out to do the task too.
            if model.pool.is_starting and not model.pool.ready:
                model.pool.check_capacity()
        return fitting[0]
    problem = f"no model {quote(name)}" if name else 'the request has no "model"'
    raise NotFound(f"{problem}. {_choices(fitting, task)}")


def _cure(task: str) -> str:
    return f'Serve {_READY_MADE[task]}, or mark your own handler with @surehand.serves("{task}")'


def _does(model: ServedModel, task: str) -> bool:
    return model.pool.info is not None and task in model.pool.info.tasks


def _not_loaded(registry: ModelRegistry) -> list[ServedModel]:
    native = (model for model in registry.models.values() if not model.source.classic)
    return [model for model in native if not model.pool.info]


def _choices(fitting: list[ServedModel], task: str) -> str:
    names = list_names([model.source.name for model in fitting])
    return f"For {task}, this server has {names or 'no default version of a model'}"
