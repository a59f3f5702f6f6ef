"""Multi Model Server forks its workers from one parent, which under `preload_model` is told to
load the model. Neither threads nor CUDA survive a fork, so that load is left to each worker."""

from __future__ import annotations

import itertools
import os
import tempfile
from typing import IO, Any, Callable

from surehand.core.devices.processes import try_lock_byte
from surehand.core.logs import log_to_stderr, logger
from surehand.core.protocol.messages import JSON

_READ_STEP = 16
_NUMBERS_BYTES = 6 * 4  # Four lengths, the status and the count of headers


class _PreloadParent:
    def __init__(self) -> None:
        from multiprocessing.util import register_after_fork

        self._pid = os.getpid()
        self.loads: list[Callable[[], object]] = []
        self.slots: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self.own_slot: int | None = None
        # Unlike `os.register_at_fork`, this runs once the child is a whole `Process`, which may
        # start a pool of its own. A load that it misses happens at the first request.
        register_after_fork(self, _PreloadParent._start_worker)

    def _start_worker(self) -> None:
        if os.getppid() != self._pid:
            return  # A worker's own pool
        try:
            self.own_slot = next(n for n in itertools.count() if try_lock_byte(self.slots, n))
        except OSError:  # This file system has no locks.
            self.own_slot = 0
        for load in self.loads:
            try:
                load()
            except Exception:  # multiprocessing would drop it without a word.
                log_to_stderr()
                logger.exception("The load failed:")


_parent: _PreloadParent | None = None


def is_mms(context: Any) -> bool:
    """TorchServe too gives its `server_name` as MMS."""
    return type(context).__module__ == "mms.context"


def is_forked() -> bool:
    from multiprocessing import parent_process

    return parent_process() is not None


def defer_to_workers(context: Any, load: Callable[[], object]) -> bool:
    """In the parent, have each worker call `load` as it starts. False in any other process."""
    global _parent
    if not is_mms(context) or is_forked():
        return False
    _parent = _parent or _PreloadParent()
    _parent.loads.append(load)
    return True


def preload_slot() -> int | None:
    """The lowest number that no other worker had. Under preload, none is given a `gpu_id`."""
    return _parent.own_slot if _parent else None


def lay_out(bodies: list[bytes], context: Any) -> None:
    """Send no headers, and fill each reply to a whole step.

    The first status lies inside a step, and so then does every other.
    """
    context.get_response_content_type = lambda _: JSON  # It has a field of its own.
    for index, body in enumerate(bodies):
        context.get_response_headers(index).clear()
        status, phrase = context.get_response_status(index)
        phrase = phrase or ""
        size = _NUMBERS_BYTES + len(context.request_ids[index] + JSON + phrase) + len(body)
        context.set_response_status(status, phrase + " " * (-size % _READ_STEP), index)
