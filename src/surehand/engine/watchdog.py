"""Ends a worker whose handler hangs, after logging where."""

from __future__ import annotations

import faulthandler
import signal
import time

HANG_SIGNAL = signal.SIGALRM
_SLACK_SECONDS = 0.01  # Calls that begin this close together share one setting of the timer.


class Watchdog:
    """The kernel's timer and faulthandler need no GIL, so they work when native code is stuck."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._good_until = 0.0

    def enable(self, seconds: float) -> None:
        """For a host that owns the process, to call on the main thread."""
        if self._seconds:
            return
        # `chain` passes the signal on to its default action, which ends the process.
        signal.signal(HANG_SIGNAL, signal.SIG_DFL)
        faulthandler.register(HANG_SIGNAL, file=2, all_threads=True, chain=True)
        self._seconds = seconds

    def begin_call(self) -> None:
        if self._seconds and (now := time.monotonic()) >= self._good_until:
            self._good_until = now + _SLACK_SECONDS
            signal.setitimer(signal.ITIMER_REAL, self._seconds + _SLACK_SECONDS)

    def rest(self) -> None:
        if self._good_until:
            self._good_until = 0.0
            signal.setitimer(signal.ITIMER_REAL, 0)
