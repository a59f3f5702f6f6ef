"""Workarounds for Multi Model Server's forked workers and for its reply format.

The server forks its workers from one parent process. With `preload_model`, it tells that parent to
load the model. Threads and CUDA do not survive a fork, so surehand defers that load to each worker.
"""

from __future__ import annotations

import itertools
import os
import tempfile
from typing import IO, Any, Callable

from surehand.core.devices.processes import try_lock_byte
from surehand.core.logs import log_to_stderr, logger
from surehand.core.protocol.messages import JSON

_READ_STEP = 16
_NUMBERS_BYTES = 6 * 4  # A reply has four lengths, a status and a count of headers.


class _PreloadParent:
    def __init__(self) -> None:
        from multiprocessing.util import register_after_fork

        self._pid = os.getpid()
        self.loads: list[Callable[[], object]] = []
        self.slots: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self.own_slot: int | None = None
        # Unlike `os.register_at_fork`, this runs once the child is a complete `Process`, which may
        # start a pool of its own. If it does not run, the model loads at the first request.
        register_after_fork(self, _PreloadParent._start_worker)

    def _start_worker(self) -> None:
        if os.getppid() != self._pid:
            return  # This process belongs to a worker's own pool.
        try:
            self.own_slot = next(n for n in itertools.count() if try_lock_byte(self.slots, n))
        except OSError:  # This file system has no locks.
            self.own_slot = 0
        for load in self.loads:
            try:
                load()
            except Exception:  # multiprocessing would drop the error silently.
                log_to_stderr()
                logger.exception("The load failed:")


_parent: _PreloadParent | None = None


def is_mms(context: Any) -> bool:
    """Check the context's class, because TorchServe also reports its `server_name` as MMS."""
    return type(context).__module__ == "mms.context"


def is_forked() -> bool:
    from multiprocessing import parent_process

    return parent_process() is not None


def defer_to_workers(context: Any, load: Callable[[], object]) -> bool:
    """In the parent, make each worker call `load` when it starts. Elsewhere, return False."""
    global _parent
    if not is_mms(context) or is_forked():
        return False
    _parent = _parent or _PreloadParent()
    _parent.loads.append(load)
    return True


def preload_slot() -> int | None:
    """Return this worker's number under `preload_model`, where the server gives no `gpu_id`."""
    return _parent.own_slot if _parent else None


def lay_out(bodies: list[bytes], context: Any) -> None:
    """Drop the replies' headers, and pad each reply and content type to a multiple of 16 bytes.

    The server's Java front end decodes what has arrived after each read of its socket. If a read
    ends inside a header or a status, it kills the worker and fails the batch. Its reads end at
    multiples of 16 bytes, so with this padding no status is split between two reads.
    """
    # The content type has a field of its own, so it is not a header.
    content_types: list[str] = []
    context.get_response_content_type = content_types.__getitem__
    for index, body in enumerate(bodies):
        headers = context.get_response_headers(index)
        content_type = headers.get("content-type", JSON)
        content_type += " " * (-len(content_type) % _READ_STEP)
        content_types.append(content_type)
        headers.clear()
        status, phrase = context.get_response_status(index)
        phrase = phrase or ""
        size = _NUMBERS_BYTES + len(context.request_ids[index] + content_type + phrase) + len(body)
        context.set_response_status(status, phrase + " " * (-size % _READ_STEP), index)
