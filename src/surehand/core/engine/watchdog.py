"""Ends a worker that hangs or is broken for good, and logs where it was."""

from __future__ import annotations

import faulthandler
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable

from surehand.core.devices.cuda import cuda_is_broken
from surehand.core.logs import logger

HANG_SIGNAL = signal.SIGALRM
STALL_SIGNAL = signal.SIGVTALRM
"""The front end sends this if the timer did not fire, as when a library has taken it over."""
BROKEN_CUDA_EXIT_CODE = 86
UNHEALTHY_EXIT_CODE = 87
_MIN_WARNING_SECONDS = 5
_SLACK_SECONDS = 0.01  # Calls that begin within this time share one setting of the timer.


class Watchdog:
    """Kills the process, after dumping its stacks, if one call of a hook takes too long.

    It uses the kernel's timer and faulthandler, which work even while native code holds the GIL.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._rearm_at = 0.0
        self._hang_signal = HANG_SIGNAL
        self.is_cuda_broken = False
        """This can be true only in a process that the watchdog may not end."""

    @property
    def is_enabled(self) -> bool:
        return bool(self._seconds)

    def enable(self, seconds: float, stacks_fd: int = 2, is_supervised: bool = False) -> None:
        """Turn the watchdog on. Call this on the main thread of a dedicated worker process."""
        if self._seconds:
            return
        numbers = [STALL_SIGNAL, HANG_SIGNAL]
        if is_supervised and callable(signal.getsignal(HANG_SIGNAL)):
            numbers.pop()  # The handler uses SIGALRM itself, so the front end must detect hangs.
            self._rearm_at = math.inf
        for number in numbers:
            # `chain` passes the signal on to its default action, which ends the process.
            signal.signal(number, signal.SIG_DFL)
            faulthandler.register(number, file=stacks_fd, all_threads=True, chain=True)
        # This dumps the stacks on a crash in native code.
        faulthandler.enable(stacks_fd, all_threads=True)
        self._seconds, self._hang_signal = seconds, numbers[-1]

    @contextmanager
    def dump_stacks_after(self, seconds: float) -> Iterator[None]:
        """Dump the stacks after `seconds`, in case the server kills the worker before the timer."""
        if self._seconds:
            faulthandler.dump_traceback_later(seconds, file=2)
        try:
            yield
        finally:
            if self._seconds:
                faulthandler.cancel_dump_traceback_later()

    def begin_call(self) -> None:
        if self._seconds and (now := time.monotonic()) >= self._rearm_at:
            self._rearm_at = now + _SLACK_SECONDS
            signal.setitimer(signal.ITIMER_REAL, self._seconds + _SLACK_SECONDS)

    def note_failure(self, error: BaseException) -> None:
        if self.is_cuda_broken or not cuda_is_broken():
            return
        self.is_cuda_broken = True
        outcome = "this worker is ending" if self._seconds else "this process needs a restart"
        logger.error("The CUDA context is broken, so %s.", outcome, exc_info=error)
        if self._seconds:
            os._exit(BROKEN_CUDA_EXIT_CODE)

    def end_unhealthy(self, error: BaseException) -> None:
        message = "An input that is known to be good failed, so this worker is ending: %s"
        logger.error(message, error, exc_info=error.__cause__)
        os._exit(UNHEALTHY_EXIT_CODE)

    def check_event_loop(self, seconds_blocked: float) -> None:
        """A hook that blocks the event loop cannot be cancelled, and stops every other one."""
        if 0 < self._seconds < seconds_blocked:
            logger.error("The async hooks' event loop is blocked, so this worker is ending.")
            signal.raise_signal(self._hang_signal)

    def rest(self) -> None:
        if 0 < self._rearm_at < math.inf:
            self._rearm_at = 0.0
            signal.setitimer(signal.ITIMER_REAL, 0)


@contextmanager
def warn_while_slow(seconds: float, async_stack: Callable[[], str]) -> Iterator[None]:
    """Log the stack of a slow load at growing intervals, since a load has no timeout."""
    loader, started, finished = threading.get_ident(), time.monotonic(), threading.Event()

    def warn() -> None:
        while not finished.wait(max(seconds, _MIN_WARNING_SECONDS, time.monotonic() - started)):
            stack = "".join(traceback.format_stack(sys._current_frames()[loader], 20)).rstrip()
            stack = async_stack() or stack
            logger.warning("Still loading after %.0f s, at:\n%s", time.monotonic() - started, stack)

    watcher = threading.Thread(target=warn, name="load-watch", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
