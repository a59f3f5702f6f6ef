"""A candidate's worker processes. A crash or a hang among them costs only that candidate."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from surehand.core.engine.loading import ModelSpec
from surehand.models.catalog import CATALOG
from surehand.repository.dependencies import dependencies_of
from surehand.repository.sources import ModelSource
from surehand.tune.samples import Sample
from surehand.tune.worker import Failed, Loaded, Reply, work

_TICK_SECONDS = 0.25
# Importing these takes longer than loading most models, so it is done once for all candidates.
_SLOW_IMPORTS = {
    "torch": ["torch"],
    "transformers": ["transformers.modeling_utils", "transformers.models.auto.tokenization_auto"],
    "sentence_transformers": ["sentence_transformers"],
    "simpletransformers": ["transformers.modeling_utils"],
}


class OutOfTime(Failed):
    def __init__(self) -> None:
        super().__init__("out of time")


@dataclass
class Crew:
    connections: list[Connection]
    deadline: float
    tick: Callable[[], None]

    def loaded(self) -> Loaded:
        loaded: list[Loaded] = [self._receive(each) for each in self.connections]
        return loaded[0]

    def together(self, samples: Sequence[Sample], budget: Mapping[str, Any]) -> Reply:
        """One large request, shared among the workers."""
        count = len(self.connections)
        for slot, connection in enumerate(self.connections):
            connection.send(([samples[slot::count]], budget))
        replies: list[Reply] = [self._receive(each)[0] for each in self.connections]
        answers = [replies[index % count].answers[index // count] for index in range(len(samples))]
        slowest = max(replies, key=lambda reply: reply.seconds)
        return Reply(answers, slowest.seconds, slowest.steps)

    def alone(self, samples: Sequence[Sample]) -> list[float]:
        """The seconds for each, as a request of its own."""
        self.connections[0].send(([[sample] for sample in samples], {}))
        return [reply.seconds for reply in self._receive(self.connections[0])]

    def _receive(self, connection: Connection) -> Any:
        try:
            while not connection.poll(_TICK_SECONDS):
                self.tick()
                if time.monotonic() > self.deadline:
                    raise OutOfTime
            message = connection.recv()
        except (EOFError, OSError):
            raise Failed("its process crashed") from None
        if isinstance(message, Failed):
            raise message
        return message


class Launcher:
    def __init__(self, source: ModelSource, scratch: Path, tick: Callable[[], None]) -> None:
        self._source, self._scratch, self._tick = source, scratch, tick
        needs = dependencies_of(source.handler.path, source.model_dir)
        ready_made = (entry.modules for entry in CATALOG if entry.class_name in needs.names)
        modules = sorted(needs.modules.union(*ready_made))
        self._context = multiprocessing.get_context("forkserver")
        slow = [name for module in modules for name in _SLOW_IMPORTS.get(module, [])]
        self._context.set_forkserver_preload(slow)

    @contextmanager
    def crew(self, settings: Mapping[str, Any], deadline: float) -> Iterator[Crew]:
        source = self._source
        config = source.config.with_settings(settings)
        spec = ModelSpec(source.handler, source.model_dir, config, self._scratch / "prepared")
        places = source.handler.path.parent, self._scratch / "workers.log"
        crew, processes = Crew([], deadline, self._tick), []
        try:
            for slot in range(config.settings.workers or 1):
                ours, theirs = self._context.Pipe()
                crew.connections.append(ours)
                process = self._context.Process(target=work, args=(theirs, spec, slot, *places))
                with theirs:
                    process.start()
                processes.append(process)
                if not slot and (config.settings.workers or 1) > 1:
                    # The others use what the first one prepares.
                    while not ours.poll(_TICK_SECONDS) and time.monotonic() < deadline:
                        self._tick()
            yield crew
        except (BrokenPipeError, ConnectionResetError):
            raise Failed("its process crashed") from None
        finally:
            for process in processes:
                process.kill()
                process.join()
            for connection in crew.connections:
                connection.close()
