"""Inside a worker: load the model, then run chunks and take in new shards between them."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from surehand.core.devices.processes import end_with_parent
from surehand.core.engine.engine import Engine, Observer
from surehand.core.engine.loading import Loader, log_load_failure
from surehand.core.engine.model_info import ModelInfo, model_info_of
from surehand.core.engine.scheduler import ChunkSize, Job, QueuedItem
from surehand.core.errors import CallerLeft, SetupError
from surehand.core.logs import log_to_stderr
from surehand.core.metrics import take_samples
from surehand.core.telemetry import Metric
from surehand.workers.admission import ServiceTimeEstimator
from surehand.workers.ipc import (
    CallRecord,
    CancelShard,
    Command,
    CommandReader,
    RunShard,
    ShardResult,
    Update,
    frame,
)

_PARTIAL_RESULT_SECONDS = 0.2
_MAX_PARAMETER_SETS = 1024


def run_process() -> None:
    """The arguments are file descriptors: the socket, the call record, and what to load."""
    end_with_parent(os.getppid())
    connection_fd, record_fd, spec_fd = map(int, sys.argv[1:])
    del sys.argv[1:]
    for fd in (connection_fd, record_fd):
        os.set_inheritable(fd, False)
    with os.fdopen(spec_fd, "rb") as file:
        spec, slot, folder = pickle.load(file)
    log_to_stderr(spec.config.settings.log_format, spec.config.settings.log_level)
    os.chdir(folder)
    run_worker(socket.socket(fileno=connection_fd), Loader(spec, slot), CallRecord(record_fd))


def run_worker(
    connection: socket.socket,
    loader: Loader,
    record: CallRecord,
    *,
    has_watchdog: bool = True,
    describe: Callable[[Engine], ModelInfo] = model_info_of,
) -> None:
    """Return when the front end has gone, or the load has failed.

    The watchdog ends the whole process after a hang, so a worker on a thread cannot have one.
    """
    with connection, suppress(ConnectionError):
        try:
            engine = loader.engine()
        except SetupError as error:
            log_load_failure(error)
            # The front end could not unpickle a subclass that the handler's own code defines.
            plain = SetupError(str(error))
            plain.public_text = error.public_text
            connection.sendall(frame(plain))
            return
        if has_watchdog:
            engine.watchdog.enable(engine.settings.chunk_timeout, record.fd, is_supervised=True)
        connection.sendall(frame(describe(engine)))
        WorkerLoop(connection, engine, record).run()


class WorkerLoop(Observer):
    """Steps the engine. As the engine's observer, it also keeps the call record up to date."""

    def __init__(self, connection: socket.socket, engine: Engine, record: CallRecord) -> None:
        engine.observer = self
        self._connection = connection
        self._engine = engine
        self._record = record
        self._estimator = ServiceTimeEstimator(engine.settings.max_batch_size)
        self._jobs: dict[int, Job] = {}
        self._shard_ids: dict[Job, int] = {}
        self._measurements: list[tuple[str, float]] = []
        self._next_partial_results = 0.0
        self._largest_chunks: dict[int, ChunkSize] = {}
        """The largest size so far, by the hash of the chunks' parameters."""

    def run(self) -> None:
        commands = CommandReader(self._connection)
        try:
            while True:
                commands.wait()
                self._step(commands)
                while self._engine.busy:
                    self._step(commands)
        finally:
            # If a reference cycle held the handler, Python might close its files unflushed.
            self._engine.observer = Observer()

    def _step(self, commands: CommandReader) -> None:
        began = time.monotonic()
        for command in commands.take():
            self._apply(command)
        engine = self._engine
        answered = engine.items_answered
        ended = engine.step()
        self._record.end_step()
        now = time.monotonic()
        self._estimator.record_step(now - began, engine.items_answered - answered, engine.busy)
        results = [self._take_result(job) for job in ended]
        if now >= self._next_partial_results:
            self._next_partial_results = now + _PARTIAL_RESULT_SECONDS
            results += [self._take_result(job) for job in self._shard_ids if job.answered]
        if results:
            samples = take_samples()
            update = Update(results, self._measurements, samples, self._estimator.seconds_per_item)
            self._connection.sendall(frame(update))
            self._measurements = []

    def _apply(self, command: Command) -> None:
        engine = self._engine
        if isinstance(command, RunShard):
            self._jobs[command.shard_id] = command.job
            self._shard_ids[command.job] = command.shard_id
            engine.submit(command.job)
        elif isinstance(command, CancelShard):
            if job := self._jobs.get(command.shard_id):
                engine.cancel(job, CallerLeft())
        elif isinstance(command, ChunkSize):
            engine.limit_chunks(command)
        else:
            settings = replace(engine.settings, **command.values)
            self._engine = Engine(engine.handler, engine.signature, settings)
            self._engine.observer = self

    def _take_result(self, job: Job) -> ShardResult:
        """Remove the job's new answers, so that the worker never holds all of a long job's."""
        shard_id, stats, answers = self._shard_ids[job], job.stats, {}
        for index in job.answered:
            answers[job.positions[index]], job.answers[index] = job.answers[index], None
        result = ShardResult(
            shard_id, answers, job.done, job.error, stats.started, stats.model_seconds
        )
        job.answered, stats.model_seconds = [], 0.0
        if job.done:
            del self._shard_ids[job], self._jobs[shard_id]
        return result

    def before_hook(self, job: Job, index: int) -> None:
        self._record.write_item(self._shard_ids[job], job.positions[index])

    def before_predict(self, chunk: Sequence[QueuedItem]) -> None:
        items = [
            (self._shard_ids[progress.job], progress.job.positions[index])
            for _, _, index, progress, _ in chunk
        ]
        load, key = len(chunk) * chunk[0].cost, hash(chunk[0].progress.arguments.key)
        largest = self._largest_chunks.get(key) or ChunkSize(0, 0)
        self._record.write_chunk(items, load, largest)
        if len(self._largest_chunks) >= _MAX_PARAMETER_SETS:
            self._largest_chunks.clear()
        self._largest_chunks[key] = ChunkSize(
            max(largest.items, len(chunk)), max(largest.load, load)
        )

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        self._measurements.append((metric.name, value))
