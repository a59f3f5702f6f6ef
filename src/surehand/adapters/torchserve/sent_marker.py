"""Tells a model's other workers that a stream has begun.

When TorchServe scales a worker down, it may put that worker's requests back in its queue. The next
worker's bytes then continue the same response, so running the request again would repeat pieces.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path


class SentMarker:
    """An empty file, which lasts as long as the stream unless its worker dies."""

    def __init__(self, request_id: str) -> None:
        # A caller can choose the start of the id. The rest is random.
        digest = hashlib.sha256(request_id.encode()).hexdigest()[:32]
        self._name = f".surehand-stream-{digest}"

    def exists(self) -> bool:
        with suppress(OSError):
            return self._path().exists()
        return False

    def create(self) -> None:
        with suppress(OSError):  # A full disk should not stop every stream.
            os.close(os.open(self._path(), os.O_CREAT | os.O_EXCL, 0o600))

    def remove(self) -> None:
        with suppress(OSError):
            self._path().unlink()

    def _path(self) -> Path:
        return Path(tempfile.gettempdir(), self._name)
