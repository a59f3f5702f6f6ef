"""Runs the engine for the request threads of one of Seldon's workers."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from surehand.core.engine.engine import POLL_SECONDS, Engine
from surehand.core.engine.loading import Loader
from surehand.core.engine.observer import Observer
from surehand.core.engine.scheduler import Job
from surehand.core.errors import CallerLeft
from surehand.core.logs import logger

# A gRPC caller leaves just before its deadline passes here, and that should count as a timeout.
_DEADLINE_SLACK_SECONDS = 0.5


class ModelThread(Observer):
    """The one thread that loads and calls the model, while the request threads wait.

    A lock would not be enough, because OpenMP and cuBLAS keep threads and memory for every thread
    that calls them.
    """

    def __init__(self, loader: Loader) -> None:
        self._has_work = threading.Event()
        self._ended: dict[Job, threading.Event] = {}
        self._cancelled: deque[Job] = deque()
        loaded: Future[Engine] = Future()
        threading.Thread(target=self._run, args=(loader, loaded), name="model", daemon=True).start()
        self.engine = loaded.result()
        with suppress(ValueError):  # Only the main thread can own a signal.
            self.engine.watchdog.enable(self.engine.settings.chunk_timeout)

    def submit(self, job: Job) -> threading.Event:
        """Return an event that is set when the job has ended."""
        ended = self._ended[job] = threading.Event()
        self.engine.submit(job)
        self.wake()
        return ended

    def cancel(self, job: Job) -> None:
        """This does not wait for the running chunk, so gRPC's own thread may call it."""
        if not job.done and time.monotonic() < job.deadline - _DEADLINE_SLACK_SECONDS:
            self._cancelled.append(job)
            self.wake()

    def wake(self) -> None:
        self._has_work.set()

    def _run(self, loader: Loader, loaded: Future[Engine]) -> None:
        try:
            engine = loader.engine()
        except BaseException as error:
            loaded.set_exception(error)
            return
        engine.observer = self
        loaded.set_result(engine)
        try:
            while True:
                self._step(engine)
        except BaseException:  # Without this thread, every caller would wait for ever.
            logger.exception("The model's thread failed, so this worker is ending.")
            os._exit(1)

    def _step(self, engine: Engine) -> None:
        if not engine.has_work:
            # Jobs that wait for async hooks still need steps, which enforce their deadlines.
            self._has_work.wait(POLL_SECONDS if engine.busy else engine.seconds_until_idle_step)
        self._has_work.clear()
        while self._cancelled:
            engine.cancel(self._cancelled.popleft(), CallerLeft())
        for job in engine.step():
            if ended := self._ended.pop(job, None):
                ended.set()
