"""A worker pool for each candidate, so that a crash or a hang costs only that candidate.

The pool is the built-in server's, and only its workers start differently. Importing torch takes
longer than loading most models, so they are forked from a process that has imported it once.
"""

from __future__ import annotations

import asyncio
import logging
import math
import multiprocessing
import os
import resource
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any, TypeVar

from surehand.core.acceleration.plan import HALF_PRECISIONS
from surehand.core.devices.processes import kill_group, kill_own_group_on_close
from surehand.core.engine.engine import Engine
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.model_info import ModelInfo, model_info_of
from surehand.core.errors import RequestError, SetupError
from surehand.core.logs import logger
from surehand.core.schema.signature import Signature
from surehand.core.settings import MAX_TIMEOUT_SECONDS, Settings
from surehand.core.telemetry import Metric
from surehand.evaluation.samples import MAX_ITEMS, Sample
from surehand.repository.dependencies import dependencies_of
from surehand.repository.sources import ModelSource
from surehand.tune.generated import TokenJudge, answer_with_tokens
from surehand.workers.ipc import CallRecord, file_in_memory
from surehand.workers.launch import LaunchedWorker, wait_on_thread
from surehand.workers.loop import run_worker
from surehand.workers.pool import PoolMetrics, WorkerPool

RUNTIMES_AND_PRECISIONS = (
    *(("onnx", "int8"), ("eager", "bfloat16"), ("eager", "float16"), ("onnx", "float32")),
    *(("eager", "int8"), ("compile", "bfloat16"), ("compile", "float16"), ("compile", "float32")),
)
"""Those to try, the most promising first."""

_FOR_GENERATORS = (
    *(("onnx", "int8"), ("onnx", "float32"), ("ctranslate2", "int8"), ("eager", "bfloat16")),
    *(("eager", "float16"), ("eager", "int8"), ("ctranslate2", "float32")),
)

_SLOW_IMPORTS = {
    "torch": ["torch"],
    "transformers": ["transformers.modeling_utils", "transformers.models.auto.tokenization_auto"],
    "sentence_transformers": ["sentence_transformers"],
    "simpletransformers": ["transformers.modeling_utils"],
}
# All the samples are sent at once, and only --time may limit them.
_NO_LIMITS = {
    "timeout": MAX_TIMEOUT_SECONDS,
    "chunk_timeout": MAX_TIMEOUT_SECONDS,
    "max_items": MAX_ITEMS,
    # When one worker's share fails, all the samples are sent again while the others still run.
    "max_queue": 2 * MAX_ITEMS,
}
_TICK_SECONDS = 0.25
_Result = TypeVar("_Result")


class CandidateFailed(Exception):
    """The text says why the candidate cannot be used."""


class OutOfTime(CandidateFailed):
    def __init__(self) -> None:
        super().__init__("out of time")


@dataclass(frozen=True)
class Capabilities:
    """What the search needs to know of the loaded handler and its machine."""

    settings: Settings
    device: str
    has_cost: bool
    classifies: bool
    accelerates: bool
    """Whether the handler passes a module through `accelerate`, and so takes any runtime."""
    unsupported: dict[tuple[str, str], str | None]
    """For each runtime and precision, why it cannot run. Empty if the handler takes none."""
    peak_bytes: int
    gives_tokens: bool = False
    """Whether the handler is a generator whose answers are compared token by token."""


@dataclass(frozen=True)
class TimedRun:
    answers: list[Any]
    seconds: float
    chunk_seconds: float


class CandidatePool(PoolMetrics):
    """Calls a `WorkerPool` from the synchronous search, and reads its metrics."""

    def __init__(
        self, launcher: PoolLauncher, spec: ModelSpec, deadline: float, judges: bool
    ) -> None:
        self._deadline, self._tick = deadline, launcher.tick
        self._loop = asyncio.new_event_loop()
        self._chunks = 0
        self._has_crashed = False
        # With `workers` unset, the pool starts one worker and adds the rest once it has loaded.
        # They then reuse the files that it exported.
        settings = replace(spec.config.settings, workers=None)
        self._pool = WorkerPool("tune", partial(launcher.launch, spec, judges), settings, self)

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        if metric is Metric.CHUNK_ITEMS:
            self._chunks += 1
        elif metric is Metric.RESTARTS_TOTAL:
            self._has_crashed = True

    @property
    def size(self) -> int:
        return len(self._pool.workers)

    def load(self) -> Capabilities:
        info = self._wait(self._load())
        assert isinstance(info, _TuneModelInfo)
        if info.fallback:
            raise CandidateFailed(info.fallback)
        return info.capabilities

    def run_batch(
        self, samples: Sequence[Sample], limits: dict[str, Any] | None = None
    ) -> TimedRun:
        """Time the samples on all the workers. Chunk `limits` also hold for later calls."""
        return self._wait(self._run_batch(samples, limits))

    def run_singly(self, samples: Sequence[Sample]) -> list[TimedRun]:
        """Send each sample as a request of its own, one after another."""
        return [self.run_batch([sample]) for sample in samples]

    def close(self) -> None:
        self._loop.run_until_complete(self._stop())
        self._loop.close()

    async def _load(self) -> ModelInfo:
        self._pool.start()
        try:
            return await self._pool.loaded()
        except SetupError as error:
            raise CandidateFailed(error) from error

    async def _run_batch(
        self, samples: Sequence[Sample], limits: dict[str, Any] | None
    ) -> TimedRun:
        if limits:
            self._pool.change_chunk_settings(limits)
        items = [sample.item for sample in samples]
        # Send one request for each worker. The pool would give a single small request to just one.
        count = min(self.size, len(items))
        started, self._chunks = time.perf_counter(), 0
        requests = [self._pool.submit(items[first::count]) for first in range(count)]
        try:
            parts = await asyncio.gather(*requests)
        except RequestError as error:
            raise CandidateFailed(await self._first_bad_sample(samples) or error) from None
        seconds = time.perf_counter() - started
        answers = [parts[index % count][index // count] for index in range(len(items))]
        return TimedRun(answers, seconds, seconds / max(1, math.ceil(self._chunks / count)))

    async def _first_bad_sample(self, samples: Sequence[Sample]) -> str | None:
        """Send each sample as a request of its own, so that the engine finds those that fail."""
        requests = [
            self._pool.submit([sample.item], item_label=_label_of(sample))
            for sample in sorted(samples, key=lambda sample: (sample.line, sample.file))
        ]
        results = await asyncio.gather(*requests, return_exceptions=True)
        errors = [each for each in results if isinstance(each, RequestError)]
        if len(errors) == len(results):
            return f"{errors[0]}. Every item tried fails: are they as a request sends them?"
        return str(errors[0]) if errors else None

    async def _stop(self) -> None:
        await self._pool.stop()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _wait(self, work: Awaitable[_Result]) -> _Result:
        task = asyncio.ensure_future(work, loop=self._loop)
        while not task.done() and not self._has_crashed:
            self._loop.run_until_complete(asyncio.wait([task], timeout=_TICK_SECONDS))
            if not task.done():
                self._tick()
                if time.monotonic() > self._deadline:
                    raise OutOfTime
        # The pool would recover from a crash, but nobody wants the settings that caused one.
        if self._has_crashed:
            if task.done():
                task.exception()  # Otherwise asyncio logs an error that nobody awaited.
            raise CandidateFailed("its process crashed")
        return task.result()


def _label_of(sample: Sample) -> str:
    """The engine formats a label, so any braces in a file's name are doubled."""
    name = sample.file.replace("{", "{{").replace("}", "}}")
    return f"the samples' file {name}" if name else f"the samples' line {sample.line}"


class PoolLauncher:
    def __init__(self, source: ModelSource, scratch: Path, tick: Callable[[], None]) -> None:
        """`tick` is called several times a second while a pool works."""
        self.tick = tick
        self._source, self._scratch = source, scratch
        modules = sorted(dependencies_of(source.handler.path, source.model_dir).all_modules())
        self._context = multiprocessing.get_context("forkserver")
        slow = [name for module in modules for name in _SLOW_IMPORTS.get(module, [])]
        self._context.set_forkserver_preload([__name__, *slow])

    @contextmanager
    def pool(
        self, settings: dict[str, Any], deadline: float, judges: bool = False
    ) -> Iterator[CandidatePool]:
        """With `judges`, the workers serve a `TokenJudge` of the handler's model."""
        source, level = self._source, logger.level
        config = source.config.with_settings({**settings, **_NO_LIMITS})
        folder = self._scratch / "prepared"
        spec = ModelSpec(
            source.handler, source.model_dir, config, folder, device_ids=source.device_ids
        )
        logger.setLevel(logging.CRITICAL)  # The pool's log lines would break the progress bar.
        try:
            with closing(CandidatePool(self, spec, deadline, judges)) as pool:
                yield pool
        finally:
            logger.setLevel(level)

    @asynccontextmanager
    async def launch(
        self, spec: ModelSpec, judges: bool, connection: socket.socket, slot: int
    ) -> AsyncIterator[LaunchedWorker]:
        folder, log = self._source.handler.path.parent, self._scratch / "workers.log"
        with file_in_memory() as file:
            record = CallRecord(file.fileno())
            arguments = (connection, DupFd(record.fd), spec, slot, folder, log, judges)
            process = self._context.Process(target=_run_forked_worker, args=arguments)
            with connection:
                process.start()
            assert process.pid

            def wait() -> int:
                process.join()
                return process.exitcode or 0

            exit_code = wait_on_thread(wait)
            try:
                yield LaunchedWorker(exit_code, record, process.pid)
            finally:
                process.kill()
                kill_group(process.pid)
                await exit_code


@dataclass(frozen=True, kw_only=True)
class _TuneModelInfo(ModelInfo):
    capabilities: Capabilities


class _TuneLoader(Loader):
    def __init__(self, spec: ModelSpec, slot: int, judges: bool) -> None:
        super().__init__(spec, slot)
        self._judges = judges
        self.gives_tokens = False

    def _warm_up(self, handler: Any, signature: Signature) -> Engine:
        if self._judges:
            return super()._warm_up(TokenJudge(handler), Signature(TokenJudge))
        self.gives_tokens = self.plan.generates and answer_with_tokens(handler)
        return super()._warm_up(handler, signature)


def _run_forked_worker(
    connection: socket.socket,
    record_fd: Any,
    spec: ModelSpec,
    slot: int,
    folder: Path,
    log: Path,
    judges: bool,
) -> None:
    # The fork server outlives `tune` for as long as a worker does, so follow `tune` itself.
    tune = multiprocessing.parent_process()
    assert tune
    kill_own_group_on_close(tune.sentinel)
    with log.open("ab") as file:  # The model's own output would break the progress bar.
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # A handler's pools start as on a server.
    loader, record = _TuneLoader(spec, slot, judges), CallRecord(record_fd.detach())
    run_worker(connection, loader, record, has_watchdog=False, describe=partial(_describe, loader))


def _describe(loader: _TuneLoader, engine: Engine) -> ModelInfo:
    plan, unsupported = loader.plan, {}
    choices = [
        (runtime, precision)
        for runtime, precision in RUNTIMES_AND_PRECISIONS
        if plan.modules
        or (plan.applies_precision and runtime == "eager" and precision in HALF_PRECISIONS)
    ]
    if plan.generates:
        choices = list(_FOR_GENERATORS)
    if plan.device.startswith("cuda"):
        choices.insert(0, ("eager", "tf32"))
    if choices:
        from surehand.core.acceleration.backends import unsupported_reason
        from surehand.core.acceleration.int8 import why_no_gain

        why_no_int8 = why_no_gain(getattr(engine.handler, "model", None))
        unsupported = {
            (runtime, precision): (plan.why_no_onnx if runtime == "onnx" else None)
            or (why_no_int8 if precision == "int8" else None)
            or unsupported_reason(Settings(runtime=runtime, precision=precision), plan.device)
            for runtime, precision in choices
        }
    unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    has_cost = "cost" in engine.signature.hooks
    capabilities = Capabilities(
        engine.settings,
        plan.device,
        has_cost,
        plan.classifies,
        bool(plan.modules),
        unsupported,
        peak_bytes,
        loader.gives_tokens,
    )
    info = replace(
        model_info_of(engine),
        workers=engine.settings.workers or 1,
        fallback=next(iter(plan.fallbacks), ""),
    )
    return _TuneModelInfo(**vars(info), capabilities=capabilities)
