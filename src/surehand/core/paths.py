"""Resolving a model's path, which may lead into another container."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path


def real_path(path: Path) -> Path:
    """Resolve the path's links, unless the result would name something else.

    For an oci:// model, KServe links /mnt/models through /proc/PID/root into another container.
    Opening a file through that link works, but resolving it gives a path in this container.
    """
    with suppress(OSError):
        if (resolved := path.resolve()).samefile(path):
            return resolved
    return path.absolute()
