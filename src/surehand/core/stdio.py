"""Standard output and error that never fail the code which writes to them.

Their reader may have gone, as in `serve | tee log` after Ctrl-C, or their disk may be full.
"""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress

write_errors: dict[int, OSError] = {}
"""The last error of each file descriptor that has lost some output."""


@functools.cache
def ignore_write_errors() -> None:
    """The streams are changed in place, because libraries keep their own references to them."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        with suppress(AttributeError, ValueError):  # The program has detached or closed it.
            file = getattr(stream.buffer, "raw", stream.buffer)
            file.write = functools.partial(_write, file.fileno())  # type: ignore[method-assign]
            if stream.errors == "strict":
                stream.reconfigure(errors="backslashreplace")


def _write(descriptor: int, data: bytes) -> int:
    try:
        return os.write(descriptor, data)
    except OSError as error:
        write_errors[descriptor] = error.with_traceback(None)
        return len(data)


def open_closed_streams() -> None:
    """After `>&-`, the next socket or file would take the stream's number, and get its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    nowhere = os.fdopen(descriptor, "w", errors="ignore")
    sys.stdout, sys.stderr = sys.stdout or nowhere, sys.stderr or nowhere
    if nowhere not in (sys.stdout, sys.stderr):
        nowhere.close()
