"""The private folder into which one version of a model is unpacked."""

from __future__ import annotations

import shutil
import threading

from surehand.core.errors import SetupError
from surehand.repository.scanner import fingerprint_of
from surehand.repository.sources import ModelSource
from surehand.torchserve_files.archive import Archive


class ModelFiles:
    """A thread may still be unpacking into the folder when it is removed."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._fingerprint = fingerprint_of([source.archive.path] if source.archive else [])
        self._unpacking = threading.Lock()
        self.cancelled = threading.Event()

    def unpack(self) -> None:
        with self._unpacking:
            if self.cancelled.is_set():
                raise SetupError("The unpacking was cancelled.")
            if self._source.archive:
                self._check_unchanged(self._source.archive)
            self._source.unpack(self.cancelled)

    def remove(self) -> None:
        self.cancelled.set()
        with self._unpacking:
            shutil.rmtree(self._source.scratch, ignore_errors=True)

    def _check_unchanged(self, archive: Archive) -> None:
        """A version may load days after the scan, and must not answer with another's files."""
        if fingerprint_of([archive.path]) != self._fingerprint:
            raise SetupError(
                f"{archive.path} has changed or gone since the server read it. Restart the "
                "server. With --watch, the server follows such changes."
            )
