"""What every kind of input has in common: its rows, its titles, and the reading of text."""

from __future__ import annotations

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from surehand.core.errors import InvalidInput, RequestError, SetupError

MAX_ROW_SIZE = 100_000_000
"""In characters for a line or a cell, and in bytes for a file in a folder."""
USUAL_TITLES = ("text", "sentence", "input", "content", "query", "question", "review")
UNDECODED = re.compile("[\udc80-\udcff]")
"""`read_lines` gives one of these for each byte that is not UTF-8."""

_Value = TypeVar("_Value")
_BLOCK_BYTES = 1 << 20
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip file. Save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
}


class Row(NamedTuple):
    value: Any
    """A table's cells by their column's index, or else the whole item."""
    size: int
    """Roughly its bytes."""
    error: RequestError | None = None
    """Why the row cannot be scored."""
    file: str | None = None
    """The row's path within a folder."""


class Input(ABC):
    """Opening an input reads it through, so that a fault in the file stops the run at its start."""

    titles: list[str]
    count: int
    """The number of rows."""
    is_table = False
    """Whether an item is made from chosen columns. Otherwise it is the row's value."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version = _version_of(path)

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """Each call starts again from the first row."""

    def cells(self, row: Row) -> list[Any]:
        """The row's value under each title, for an output that is a table."""
        return [row.value]

    def digest(self) -> str:
        return file_digest(self.path)

    def check_unchanged(self) -> None:
        if _version_of(self.path) != self._version:
            raise self.changed()

    def changed(self) -> SetupError:
        return SetupError(
            f"{self.path} changed during the run. When it is complete, run again with --force."
        )


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def in_batches(
    values: Iterable[_Value], size_of: Callable[[_Value], int], max_count: int, max_bytes: int
) -> Iterator[list[_Value]]:
    batch: list[_Value] = []
    total = 0
    for value in values:
        batch.append(value)
        total += size_of(value)
        if len(batch) >= max_count or total >= max_bytes:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def normalize_title(title: str) -> str:
    return " ".join(title.split()).casefold()


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    for mark, problem in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise SetupError(f"{path} is {problem} first.")
    encoding: str = json.detect_encoding(start)
    return encoding


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines, with any kind of line break as "\\n"."""
    encoding = encoding_of(path)
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            while line := file.readline(MAX_ROW_SIZE):
                if len(line) == MAX_ROW_SIZE:
                    raise SetupError(f"{path} has a line of over {MAX_ROW_SIZE:,} characters.")
                # Where files were joined, each one's byte order mark starts a line.
                yield line.lstrip("\ufeff")
    except UnicodeError:
        raise SetupError(f"{path} is not valid {encoding}. Save it as UTF-8.") from None


def check_decoded(text: str, line: int) -> RequestError | None:
    if text.isascii() or not UNDECODED.search(text):
        return None
    return InvalidInput(f"line {line} is not in the UTF-8 encoding. Save the file as UTF-8")
