"""Gives the engine a step between batches, since TorchServe never calls an idle worker."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from surehand.core.engine.engine import Engine


class IdleTimer:
    """Each step has a thread of its own, which then ends.

    A lasting thread would keep a second team of OpenMP threads, and that slows the first. No timer
    starts before the first batch, and so none before Multi Model Server forks its workers.
    """

    def __init__(self) -> None:
        self._handler_lock = threading.RLock()
        self._is_set = False

    @contextmanager
    def batch(self, engine: Engine) -> Iterator[None]:
        """No idle step runs inside this block, so a caller's items stay on the caller's thread."""
        with self._handler_lock:
            yield
            self._set(engine)

    def _set(self, engine: Engine) -> None:
        if self._is_set or engine.busy:
            return
        if (seconds := engine.seconds_until_idle_step) is not None:
            self._is_set = True
            timer = threading.Timer(seconds, self._step, [engine])
            timer.daemon = True
            timer.start()

    def _step(self, engine: Engine) -> None:
        with self._handler_lock:
            self._is_set = False
            if not engine.busy:
                engine.step()
            self._set(engine)
