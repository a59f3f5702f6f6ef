"""Ends a worker whose handler hangs, after logging where."""

from __future__ import annotations

import faulthandler
import signal

HANG_SIGNAL = signal.SIGALRM


class Watchdog:
    """The kernel's timer and faulthandler need no GIL, so they work when native code is stuck."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        # `chain` passes the signal on to its default action, which ends the process.
        faulthandler.unregister(HANG_SIGNAL)
        signal.signal(HANG_SIGNAL, signal.SIG_DFL)
        faulthandler.register(HANG_SIGNAL, file=2, all_threads=True, chain=True)

    def __enter__(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, self._seconds)

    def __exit__(self, *exception: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
