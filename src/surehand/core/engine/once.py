"""The load-once guard."""

from __future__ import annotations

import os
import threading
from typing import Callable, Generic, TypeVar

from surehand.core.errors import SetupError

_Result = TypeVar("_Result")

FORKED = (
    "The model was loaded before this process was forked, and the threads and GPU context that it "
    "needs did not survive the fork. Load it in the child only, or start the child with spawn. "
    "On Multi Model Server, set preload_model=false."
)
FORKED_CUDA = "Cannot re-initialize CUDA in forked subprocess"
FORKED_CUDA_CURE = (
    "CUDA was used before this process was forked, perhaps as the handler's file was imported. "
    "Move that into load or, on Multi Model Server, set preload_model=false."
)


class Once(Generic[_Result]):
    """Runs a load once in a process, for any number of threads. A failed one can be tried again."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._running = False
        self._results: list[_Result] = []

    def refuse_if_forked(self) -> None:
        """Takes no lock, since a thread that exists only in the parent may hold it."""
        if os.getpid() == self._pid:
            return
        # Loading again is no cure: a runtime's thread pools stay broken in the child.
        if self._results or self._running:
            raise SetupError(FORKED)
        self._pid, self._lock = os.getpid(), threading.RLock()

    def run(self, load: Callable[[], _Result]) -> _Result:
        self.refuse_if_forked()
        with self._lock:
            if self._running:
                raise SetupError("load calls initialize, which calls load. Remove that call.")
            if not self._results:
                self._running = True
                try:
                    self._results.append(load())
                finally:
                    self._running = False
            return self._results[0]
