"""A worker: loads the model, then runs chunks and takes in new requests between them."""

from __future__ import annotations

import os
import pickle
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from surehand.core.devices.processes import end_with_parent
from surehand.core.engine.engine import Engine
from surehand.core.engine.job import Job
from surehand.core.engine.loading import Loader, log_load_failure
from surehand.core.engine.model_info import model_info_of
from surehand.core.engine.observer import Observer
from surehand.core.engine.scheduler import QueuedItem
from surehand.core.errors import CallerLeft, SetupError
from surehand.core.logs import log_to_stderr
from surehand.core.telemetry.metrics import OWN_SAMPLES, Metric
from surehand.workers.ipc import Cancel, Inbox, LowerBudget, Reply, Run, Update, frame
from surehand.workers.recorder import Recorder
from surehand.workers.service_time import ServiceTimeEstimator

_PROGRESS_SECONDS = 0.2


def main() -> None:
    """Run as a process. The arguments are the socket, the recorder's file, and what to load."""
    end_with_parent(os.getppid())
    connection_fd, recorder_fd, orders_fd = map(int, sys.argv[1:])
    del sys.argv[1:]
    for fd in (connection_fd, recorder_fd):
        os.set_inheritable(fd, False)
    with os.fdopen(orders_fd, "rb") as orders:
        spec, slot, folder = pickle.load(orders)
    log_to_stderr(spec.config.settings.log_format, spec.config.settings.log_level)
    os.chdir(folder)
    work(socket.socket(fileno=connection_fd), Loader(spec, slot), Recorder(recorder_fd), True)


def work(connection: socket.socket, loader: Loader, recorder: Recorder, owns_process: bool) -> None:
    """Returns when the front has gone, or the load has failed."""
    with connection, suppress(ConnectionError):
        try:
            engine = loader.engine()
        except SetupError as error:
            log_load_failure(error)
            connection.sendall(frame(SetupError(str(error))))
            return
        if owns_process:
            engine.watchdog.enable(engine.settings.chunk_timeout, recorder.fd, is_supervised=True)
        connection.sendall(frame(model_info_of(engine)))
        WorkerLoop(connection, engine, recorder).serve()


class WorkerLoop(Observer):
    def __init__(self, connection: socket.socket, engine: Engine, recorder: Recorder) -> None:
        engine.observer = self
        self._connection = connection
        self._engine = engine
        self._recorder = recorder
        self._pace = ServiceTimeEstimator(engine.settings.max_batch_size)
        self._jobs: dict[int, Job] = {}
        self._tickets: dict[Job, int] = {}
        self._measurements: list[tuple[str, float]] = []
        self._progress_at = 0.0

    def serve(self) -> None:
        engine, inbox = self._engine, Inbox(self._connection)
        while True:
            inbox.wait()
            self._step(inbox)
            while engine.busy:
                self._step(inbox)

    def _step(self, inbox: Inbox) -> None:
        engine = self._engine
        began, answered = time.monotonic(), engine.items_answered
        for message in inbox.take():
            self._obey(message)
        ended = engine.step()
        self._recorder.note_rest()
        now = time.monotonic()
        self._pace.note_step(now - began, engine.items_answered - answered, engine.busy)
        replies = [self._reply(job) for job in ended]
        if now >= self._progress_at:
            self._progress_at = now + _PROGRESS_SECONDS
            replies += [self._reply(job) for job in self._tickets if job.answered]
        if replies:
            samples = [OWN_SAMPLES.popleft() for _ in range(len(OWN_SAMPLES))]
            update = Update(replies, self._measurements, samples, self._pace.seconds_per_item)
            self._connection.sendall(frame(update))
            self._measurements = []

    def _obey(self, message: Run | Cancel | LowerBudget) -> None:
        if isinstance(message, Run):
            self._jobs[message.ticket], self._tickets[message.job] = message.job, message.ticket
            self._engine.submit(message.job)
        elif isinstance(message, LowerBudget):
            self._engine.lower_budget(message.failed_load)
        elif message.ticket in self._jobs:
            self._engine.cancel(self._jobs[message.ticket], CallerLeft())

    def _reply(self, job: Job) -> Reply:
        """Takes out what is new, so that the worker need not hold a long job's answers."""
        ticket, stats, answers = self._tickets[job], job.stats, {}
        for index in job.answered:
            answers[job.positions[index]], job.answers[index] = job.answers[index], None
        reply = Reply(ticket, answers, job.done, job.error, stats.started, stats.model_seconds)
        job.answered, stats.model_seconds = [], 0.0
        if job.done:
            del self._tickets[job], self._jobs[ticket]
        return reply

    def entering_hook(self, job: Job, index: int) -> None:
        self._recorder.note_item(self._tickets[job], job.positions[index])

    def entering_predict(self, chunk: Sequence[QueuedItem]) -> None:
        items = [
            (self._tickets[task.job], task.job.positions[index]) for _, _, index, task, _ in chunk
        ]
        self._recorder.note_chunk(items, len(chunk) * chunk[0].cost)

    def measure(self, metric: Metric, value: float = 1, label: str = "", /) -> None:
        self._measurements.append((metric.name, value))
