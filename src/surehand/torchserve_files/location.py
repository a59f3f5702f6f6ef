"""Source files and locations in them, so that `check` can point at a fault and fix it."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from surehand.core.errors import SetupError
from surehand.core.model_config import MAX_FILE_BYTES

LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass(frozen=True, eq=False)
class SourceFile:
    name: str
    text: str = ""
    codec: str = "utf-8"
    """The codec that encodes `text` back into exactly the original bytes."""
    path: Path | None = None
    """The path that `--fix` may write to. It is None for a file inside an archive."""

    @property
    def content(self) -> bytes:
        return self.text.encode(self.codec)

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(end.end() for end in LINE_END.finditer(self.text))]

    @property
    def line_end(self) -> str:
        first = LINE_END.search(self.text)
        return first[0] if first else "\n"


@dataclass(frozen=True)
class Location:
    """A span of characters in a source file. Without `start`, it stands for the whole file."""

    source: SourceFile
    start: int = -1
    end: int = -1

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int | None:
        return bisect_right(self.source.line_starts, self.start) or None

    @property
    def whole_lines(self) -> Location:
        """The span widened to whole lines, without the final line ending."""
        start = self.source.line_starts[(self.line or 1) - 1]
        end = LINE_END.search(self.source.text, max(start, self.end))
        return Location(self.source, start, end.start() if end else len(self.source.text))


@dataclass(frozen=True, eq=False)
class Node:
    """A value in JSON or YAML. A mapping's `value` is a dict of nodes."""

    value: Any
    place: Location
    key: Location
    """The location of its key. A value that has no key has its own location here."""

    @property
    def fields(self) -> dict[str, Node]:
        return self.value if isinstance(self.value, dict) else {}


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise SetupError(f"{path} is not a regular file. Save its text to one, and check that.")
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for a config.")
    return content


def wide_encoding(content: bytes) -> str | None:
    """The codec of a file saved as UTF-16 or UTF-32, or None for any other file."""
    encoding = json.detect_encoding(content)
    return None if encoding.startswith("utf-8") else encoding
