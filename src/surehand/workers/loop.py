"""Inside a worker: load the model, then run chunks and take in new shards between them."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from surehand.core.devices.processes import end_with_parent
from surehand.core.engine.engine import POLL_SECONDS, Engine
from surehand.core.engine.loading import Loader, log_load_failure
from surehand.core.engine.model_info import ModelInfo, model_info_of
from surehand.core.engine.observer import Observer
from surehand.core.engine.scheduler import ChunkSize, Job, QueuedItem
from surehand.core.errors import CallerLeft, SetupError
from surehand.core.logs import log_to_stderr
from surehand.core.metrics.flush_timer import FlushTimer
from surehand.core.metrics.recording import flush_with, record_separately, take_samples
from surehand.core.telemetry import Metric
from surehand.workers.admission import ServiceTimeEstimator
from surehand.workers.calls import CallSender
from surehand.workers.ipc import (
    CallRecord,
    CallResult,
    CancelShard,
    Command,
    CommandReader,
    Measurement,
    PauseShard,
    PostponeAudit,
    RunShard,
    ShardResult,
    Update,
    frame,
)

_PARTIAL_RESULT_SECONDS = 0.2
_MAX_PARAMETER_SETS = 1024
_WAKE_BYTES = 4096
_NO_SHARD = 2**63  # A cancelled hook may still run after its shard has ended.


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
    record_separately()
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
        self._connection = connection
        self._commands = CommandReader(connection)
        self._deferred: list[Command] = []
        """Those that were read during a call of the handler."""
        self._sending = threading.RLock()
        self._calls = CallSender(self._send, lambda job: self._shard_ids.get(job))
        self._woken, self._waker = socket.socketpair()
        self._use(engine)
        self._record = record
        self._estimator = ServiceTimeEstimator(engine.settings.max_batch_size)
        self._jobs: dict[int, Job] = {}
        self._shard_ids: dict[Job, int] = {}
        self._streaming: dict[Job, None] = {}
        self._measurements: list[Measurement] = []
        self._next_partial_results = 0.0
        self._is_audit_step = False
        self._largest_chunks: dict[int, ChunkSize] = {}
        """The largest size so far, by the hash of the chunks' parameters."""

    def run(self) -> None:
        commands = self._commands
        flush_with(FlushTimer(self._send_metrics))
        try:
            while True:
                if self._deferred:
                    self._apply_deferred()
                elif not self._engine.busy:
                    self._wait_while_idle()
                elif not self._engine.has_work:
                    commands.wait_or_wake(self._woken.fileno(), POLL_SECONDS)
                    with suppress(BlockingIOError):
                        self._woken.recv(_WAKE_BYTES, socket.MSG_DONTWAIT)
                self._step(commands)
        finally:
            flush_with(None)
            self._woken.close()
            self._waker.close()
            # If a reference cycle held the handler, Python might close its files unflushed.
            del self._engine

    def _wait_while_idle(self) -> None:
        if (seconds := self._engine.seconds_until_idle_step) is None:
            self._commands.wait()
        else:
            self._commands.wait_or_wake(self._woken.fileno(), seconds)

    def _apply_deferred(self) -> None:
        commands, self._deferred = self._deferred, []
        for command in commands:
            self._apply(command)

    def _use(self, engine: Engine) -> None:
        self._engine = engine
        engine.observer, engine.call_model = self, self._calls.call_model

    def _send(self, message: object) -> None:
        content = frame(message)
        with self._sending:  # The event loop's thread sends too.
            self._connection.sendall(content)

    def _step(self, commands: CommandReader) -> None:
        began = time.monotonic()
        for command in commands.take():
            self._apply(command)
        engine = self._engine
        before, steps_before = engine.items_answered, self._stream_steps
        self._is_audit_step = False
        ended = engine.step()
        answered = engine.items_answered - before
        self._record.end_step(bool(answered or ended))
        now = time.monotonic()
        # The engine times streams itself, and an audit's time is no item's.
        if steps_before == self._stream_steps and not self._is_audit_step:
            self._estimator.record_step(now - began, answered, engine.has_work)
        results = [self._take_result(job) for job in ended]
        if self._streaming:
            changed = [job for job in self._streaming if job.pieces or job.answered]
            results += map(self._take_result, changed)
        if now >= self._next_partial_results:
            self._next_partial_results = now + _PARTIAL_RESULT_SECONDS
            changed = [job for job in self._shard_ids if job.answered or job.stats.started]
            results += map(self._take_result, changed)
        if results or self._is_audit_step:
            self._send_update(results, self._measurements)
            self._measurements = []

    @property
    def _stream_steps(self) -> int:
        runner = self._engine.stream_runner
        return runner.steps_taken if runner else 0

    def _send_update(self, results: list[ShardResult], measured: list[Measurement]) -> None:
        with self._sending:  # A gauge's values must arrive in order.
            self._send(Update(results, measured, take_samples(), self._estimator.seconds_per_item))

    def _send_metrics(self) -> None:
        """Send what the handler has recorded in its load, or while no request has ended."""
        with suppress(OSError):  # The front end has gone.
            self._send_update([], [])

    def _apply(self, command: Command) -> None:
        engine = self._engine
        if isinstance(command, RunShard):
            new = self._jobs[command.shard_id] = command.to_job()
            self._shard_ids[new] = command.shard_id
            if new.streams:
                self._streaming[new] = None
            engine.submit(new)
        elif isinstance(command, CancelShard):
            if job := self._jobs.get(command.shard_id):
                engine.cancel(job, CallerLeft())
        elif isinstance(command, PauseShard):
            if job := self._jobs.get(command.shard_id):
                job.is_reader_behind = command.is_paused
        elif isinstance(command, ChunkSize):
            engine.limit_chunks(command)
        elif isinstance(command, PostponeAudit):
            if engine.audit:
                engine.audit.postpone(command.until)
        elif isinstance(command, CallResult):
            engine.loop.call_soon(self._calls.deliver, command)
        else:
            settings = replace(engine.settings, **command.values)
            self._use(type(engine)(engine.handler, engine.signature, settings, engine.loop))

    def _take_result(self, job: Job) -> ShardResult:
        """Remove the job's new answers, so that the worker never holds all of a long job's."""
        shard_id, stats, answers = self._shard_ids[job], job.stats, {}
        for index in job.answered:
            answers[job.positions[index]], job.answers[index] = job.answers[index], None
        spans = list(stats.spans) if job.done and stats.spans else ()
        pieces = [(job.positions[at], each) for at, each in job.take_pieces()] if job.pieces else ()
        times = stats.started, stats.model_seconds
        result = ShardResult(shard_id, answers, job.done, job.error, *times, spans, pieces)
        job.answered, stats.started, stats.model_seconds = [], None, 0.0
        if job.done:
            del self._shard_ids[job], self._jobs[shard_id]
            self._streaming.pop(job, None)
        return result

    def before_hook(self, job: Job, index: int) -> None:
        self._record.write_item(self._shard_ids[job], job.positions[index])

    def before_audit(self) -> None:
        self._is_audit_step = True
        self._record.write_audit()

    def pieces_sent(self) -> None:
        if results := [
            self._take_result(job) for job in self._streaming if job.pieces and not job.done
        ]:
            self._send_update(results, [])
        for command in self._commands.take():
            self._deferred.append(command)
            if isinstance(command, CancelShard) and (job := self._jobs.get(command.shard_id)):
                job.deadline = 0

    def call_progressed(self) -> None:
        self._record.note_progress()

    def stream_answered(self, seconds: float) -> None:
        self._estimator.record_stream(seconds)

    def before_async_step(self, job: Job, index: int) -> None:
        self._record.write_async_item(self._shard_ids.get(job, _NO_SHARD), job.positions[index])

    def after_async_step(self) -> None:
        self._record.write_async_item(0, 0, is_running=False)

    def wake(self) -> None:
        with suppress(OSError):  # The socket is full, or the worker is ending.
            self._waker.send(b"\0", socket.MSG_DONTWAIT)

    def before_predict(self, chunk: Sequence[QueuedItem]) -> None:
        items = [
            (self._shard_ids[progress.job], progress.job.positions[index])
            for _, _, index, progress, _ in chunk
        ]
        load, key = len(chunk) * chunk[0].cost, hash(chunk[0].progress.context.arguments.key)
        largest = self._largest_chunks.get(key) or ChunkSize(0, 0)
        self._record.write_chunk(items, load, largest)
        if len(chunk) <= largest.items and load <= largest.load:
            return
        if len(self._largest_chunks) >= _MAX_PARAMETER_SETS:
            self._largest_chunks.clear()
        self._largest_chunks[key] = ChunkSize(
            max(largest.items, len(chunk)), max(largest.load, load)
        )

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        self._measurements.append((metric._name_, value, label))
