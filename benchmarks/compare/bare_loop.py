"""Run surehand's handler on sorted chunks with no engine or server, as a baseline for bulk."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.scheduler import ChunkBudget
from surehand.repository.sources import open_source

_loaded: dict[str, Any] = {}


def load(archive: Path, device: str, scratch: Path) -> None:
    source = open_source(str(archive), None, None, [], scratch)
    source.unpack()
    config = source.config.with_assignments([f"device={device}"])
    engine = Loader(ModelSpec(source.handler, source.model_dir, config)).engine()
    budget = ChunkBudget(engine.settings.max_batch_size, engine.settings.max_batch_cost, True)
    _loaded.update(handler=engine.handler, budget=budget)


def answer(texts: list[str]) -> list[Any]:
    import torch

    handler, budget = _loaded["handler"], _loaded["budget"]
    items = [handler.preprocess(text) for text in texts]
    costs = [handler.cost(item) for item in items]
    waiting = sorted(range(len(items)), key=costs.__getitem__, reverse=True)
    answers: list[Any] = [None] * len(items)
    with torch.inference_mode():
        while waiting:
            size = budget.capacity(costs[waiting[0]])
            chunk, waiting = waiting[:size], waiting[size:]
            for index, output in zip(chunk, handler.predict([items[index] for index in chunk])):
                answers[index] = handler.postprocess(output)
    return answers
