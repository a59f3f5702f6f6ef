"""One of Seldon's workers: the thread that owns its model, and its place among the others."""

from __future__ import annotations

import fcntl
import itertools
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import IO, Any

from surehand.core.engine.engine import Engine
from surehand.core.engine.job import Job
from surehand.core.engine.loading import Loader
from surehand.core.errors import NotReady
from surehand.core.logs import logger

_LOADING, _SERVING = b"l", b"s"


class ModelThread:
    """Loads the model and makes every call to it, while the request threads wait.

    Taking turns would not do: OpenMP and cuBLAS keep threads and memory for each thread that calls.
    """

    def __init__(self, loader: Loader) -> None:
        self._has_work = threading.Event()
        self._ended: dict[Job, threading.Event] = {}
        loaded: Future[Engine] = Future()
        threading.Thread(target=self._run, args=(loader, loaded), name="model", daemon=True).start()
        self.engine = loaded.result()
        with suppress(ValueError):  # Only the main thread can own a signal.
            self.engine.watchdog.enable(self.engine.settings.chunk_timeout)

    def answer(self, job: Job) -> list[Any]:
        ended = self._ended[job] = threading.Event()
        self.engine.submit(job)
        self._has_work.set()
        ended.wait()
        return job.result()

    def _run(self, loader: Loader, loaded: Future[Engine]) -> None:
        try:
            engine = loader.engine()
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(engine)
        try:
            while self._has_work.wait():
                self._has_work.clear()
                while engine.busy:
                    self._wake(engine.step())
        except BaseException:  # Without this thread, every caller would wait for ever.
            logger.exception("The model's thread failed, so this worker is ending.")
            os._exit(1)

    def _wake(self, jobs: list[Job]) -> None:
        for job in jobs:
            if ended := self._ended.pop(job, None):
                ended.set()


class Roster:
    """Made before the fork. Each worker locks one byte, which the kernel frees when it ends."""

    def __init__(self) -> None:
        self._rest = tempfile.TemporaryFile()  # noqa: SIM115
        self._grpc = tempfile.TemporaryFile()  # noqa: SIM115

    @contextmanager
    def joining(self) -> Iterator[int]:
        """Around the load. Gives this worker's number among its kind, which chooses its GPU."""
        if multiprocessing.parent_process() is None:  # gunicorn forks without multiprocessing.
            yield next(slot for slot in itertools.count() if _lock(self._rest, slot))
            return
        slot = next(
            slot
            for slot in itertools.count()
            if not self._state(slot).strip(b"\0") and _lock(self._grpc, slot)
        )
        os.pwrite(self._grpc.fileno(), _LOADING, slot)
        yield slot
        os.pwrite(self._grpc.fileno(), _SERVING, slot)

    def check_grpc_workers(self) -> None:
        """Only REST workers answer probes, and Seldon replaces only those."""
        for slot in range(os.fstat(self._grpc.fileno()).st_size):
            if _lock(self._grpc, slot, fcntl.LOCK_SH):
                raise NotReady(
                    "a gRPC worker has ended, and Seldon does not replace it. "
                    "The log has the cause. Restart the server"
                )
            if self._state(slot) != _SERVING:
                raise NotReady("a gRPC worker is still loading the model")

    def _state(self, slot: int) -> bytes:
        return os.pread(self._grpc.fileno(), 1, slot)


def _lock(file: IO[bytes], slot: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB, 1, slot)
    except (BlockingIOError, PermissionError):
        return False
    return True
