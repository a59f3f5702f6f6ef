"""One of a candidate's processes: it loads the handler, and times the real engine."""

from __future__ import annotations

import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from surehand.core.devices.processes import end_with_parent
from surehand.core.engine.engine import Engine
from surehand.core.engine.job import Job
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.errors import RequestError, SetupError
from surehand.core.settings import Settings

ARITHMETIC = (
    *(("onnx", "int8"), ("eager", "bfloat16"), ("eager", "float16"), ("eager", "int8")),
    *(("onnx", "float32"), ("compile", "bfloat16"), ("compile", "float16"), ("compile", "float32")),
)
"""Each runtime and precision to try, the most promising first."""


@dataclass(frozen=True)
class Loaded:
    settings: Settings
    device: str
    has_cost: bool
    classifies: bool
    obstacles: dict[tuple[str, str], str | None]
    """For each of `ARITHMETIC`. Empty if the handler has no runtime to choose."""
    peak_bytes: int


class Failed(Exception):
    """A candidate that cannot be used. The text says why."""


def work(connection: Connection, spec: ModelSpec, slot: int, folder: Path, log: Path) -> None:
    end_with_parent(os.getppid())
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    with log.open("ab") as file:  # The model's own output would tear the progress bar.
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # A handler's pools start as on a server.
    with suppress(EOFError):
        try:
            loader = Loader(spec, slot)
            engine = loader.engine()
            if loader.plan.fallbacks:
                raise Failed(loader.plan.fallbacks[0])
            connection.send(_describe(loader))
            while True:
                requests, budget = connection.recv()
                sized = Engine(engine.handler, engine.signature, replace(engine.settings, **budget))
                connection.send([_answer(sized, items) for items in requests])
        except (SetupError, RequestError, Failed) as error:
            connection.send(Failed(str(error)))


def _describe(loader: Loader) -> Loaded:
    engine, plan, obstacles = loader.engine(), loader.plan, {}
    if plan.modules:
        from surehand.core.acceleration.hardware import obstacle

        obstacles = {
            each: obstacle(Settings(runtime=each[0], precision=each[1]), plan.device)
            for each in ARITHMETIC
        }
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    has_cost = "cost" in engine.signature.hooks
    return Loaded(engine.settings, plan.device, has_cost, plan.classifies, obstacles, peak)


@dataclass(frozen=True)
class Reply:
    answers: list[Any]
    seconds: float
    steps: int


def _answer(engine: Engine, samples: list[tuple[int, Any]]) -> Reply:
    job = Job([item for _, item in samples])
    started, steps = time.perf_counter(), 0
    engine.submit(job)
    while not job.done:
        engine.step()
        steps += 1
    if job.error:
        raise _account_of(engine, samples) or job.error
    return Reply(job.answers, time.perf_counter() - started, steps)


def _account_of(engine: Engine, samples: list[tuple[int, Any]]) -> Failed | None:
    """As requests of their own, so that the engine finds each item that fails."""
    in_order = sorted(samples, key=lambda sample: sample[0])
    jobs = [Job([item], item_label=f"the samples' line {line}") for line, item in in_order]
    engine.run(jobs)
    errors = [job.error for job in jobs if job.error]
    if len(errors) == len(jobs):
        return Failed(f"{errors[0]}. Every item tried fails: are they as a request sends them?")
    return Failed(str(errors[0])) if errors else None
