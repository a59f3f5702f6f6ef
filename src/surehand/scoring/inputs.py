"""Choosing the reader for an input, and the readers of text, JSON Lines and folders."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from surehand.core.errors import InvalidInput, RequestError, SetupError, TooLarge
from surehand.core.schema.text import parse_json
from surehand.scoring.delimited import DelimitedInput
from surehand.scoring.rows import (
    MAX_ROW_SIZE,
    USUAL_TITLES,
    Input,
    Row,
    check_decoded,
    encoding_of,
    file_digest,
    normalize_title,
    read_lines,
)

MEDIA_SUFFIXES = frozenset(
    (
        *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jp2", ".jpeg", ".jpg", ".pbm", ".pgm"),
        *(".png", ".ppm", ".tif", ".tiff", ".webp"),
        *(".aac", ".aif", ".aiff", ".au", ".caf", ".flac", ".m4a", ".mp3", ".oga", ".ogg"),
        *(".opus", ".wav", ".webm", ".wma"),
    )
)
_MAX_KEYS = 10_000


def open_input(path: Path, columns: Sequence[str], has_header: bool = True) -> Input:
    suffix = path.suffix.lower()
    if path.is_dir():
        return FolderInput(path)
    if not path.is_file():
        problem = "is not a file, so it cannot be read again" if path.exists() else "does not exist"
        raise SetupError(f"{path} {problem}. Give --input a file or a folder.")
    if suffix in (".parquet", ".pq"):
        from surehand.scoring.parquet import ParquetInput

        return ParquetInput(path)
    if suffix in (".jsonl", ".ndjson", ".json"):
        return JsonLinesInput(path)
    if suffix in (".csv", ".tsv", ".tab"):
        return DelimitedInput(path, columns, has_header)
    if suffix in (".txt", ".text", ""):
        is_table = columns or _is_saved_sheet(path)
        return DelimitedInput(path, columns, has_header) if is_table else TextInput(path)
    encoding_of(path)  # It names the cure for a workbook or a compressed file.
    raise SetupError(
        f"Cannot tell what {path} holds. Give --input a file that ends in .csv, .tsv, .jsonl, "
        ".parquet or .txt, or a folder of images or sounds."
    )


def _is_saved_sheet(path: Path) -> bool:
    """A spreadsheet's "Unicode text" is a .txt file, in UTF-16 and with tabs."""
    titles = next(read_lines(path), "").split("\t")
    has_usual_title = any(normalize_title(each.strip('"\n')) in USUAL_TITLES for each in titles)
    return len(titles) > 1 and (has_usual_title or encoding_of(path) == "utf-16")


class TextInput(Input):
    """Each line is a row, but for the blank lines that end the file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.titles, self.count = ["text"], 0
        for number, line in enumerate(read_lines(path), 1):
            if line.strip():
                self.count = number

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(itertools.islice(read_lines(self.path), self.count), 1):
            yield Row(line.rstrip("\n"), len(line), check_decoded(line, number))


class JsonLinesInput(Input):
    """Each line that is not blank is a row. Its titles are the keys of all its objects."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._check_layout()
        keys: dict[str, None] = {}
        self.count, has_others = 0, False
        for row in self.rows():
            self.count += 1
            if type(row.value) is dict:
                keys.update(dict.fromkeys(row.value))
            else:
                has_others = True
            if len(keys) > _MAX_KEYS:
                raise SetupError(
                    f"The objects in {path} have over {_MAX_KEYS:,} different keys. "
                    'Put each inside another, as in {"item": {...}}, and give --column item.'
                )
        self.keys = list(keys)
        self._has_others = has_others
        self.titles = list(keys)
        if has_others:
            self.titles.append("input" if "input" not in keys else "input_line")

    def _check_layout(self) -> None:
        lines = filter(None, map(str.strip, read_lines(self.path)))
        first, second = next(lines, ""), next(lines, None)
        is_one_list = first.startswith("[") and self.path.suffix.lower() == ".json"
        if first in ("[", "{", "[{") or (is_one_list and (second is None or first[-1] != "]")):
            raise SetupError(
                f"{self.path} is one JSON document, and JSON Lines has one whole item on each "
                "line. Convert it, as `jq -c '.[]'` does for a list."
            )

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(read_lines(self.path), 1):
            if not line.strip():
                continue
            value, error = line.rstrip("\n"), check_decoded(line, number)
            try:
                value = value if error else parse_json(value)
            except RequestError as problem:
                error = type(problem)(f"line {number}: {problem}".replace("(line 1, ", "(", 1))
            yield Row(value, len(line), error)

    def cells(self, row: Row) -> list[Any]:
        if type(row.value) is not dict:
            return [*(None for _ in self.keys), row.value]
        return [*map(row.value.get, self.keys), *([None] if self._has_others else [])]


class FolderInput(Input):
    """Each image or sound in the folder and its subfolders is a row, in the order of the paths."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.titles = ["file"]
        self.skipped = 0
        """How many files are neither images nor sounds."""
        self.files = sorted(self._find(path, "", frozenset()))
        self.count = len(self.files)
        if not self.files:
            raise SetupError(f"{path} holds no images or sounds. For a table, give --input a file.")

    def _find(self, folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        real = folder.resolve()
        if real in above:  # A link leads back up.
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith((".", "__MACOSX")):
                    continue
                if entry.is_dir():
                    yield from self._find(Path(entry), f"{prefix}{entry.name}/", above | {real})
                elif Path(entry.name).suffix.lower() in MEDIA_SUFFIXES:
                    yield prefix + entry.name
                else:
                    self.skipped += 1

    def rows(self) -> Iterator[Row]:
        """A row's value is its path. `read` gives the item, so that skipping a row is cheap."""
        for name in self.files:
            yield Row(name, self._size_of(name), None, name)

    def read(self, row: Row) -> bytes:
        path: Path = self.path / row.value
        if row.size > MAX_ROW_SIZE:
            raise TooLarge(f"the file is over {MAX_ROW_SIZE:,} bytes. Split it")
        if path.is_file():
            try:
                return path.read_bytes()
            except PermissionError:
                raise InvalidInput("the file cannot be read: permission denied") from None
        if not os.path.lexists(path):
            raise self.changed()
        raise InvalidInput("this is a broken link, or not an ordinary file")

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows():
            path = self.path / row.value
            is_read = 0 < row.size <= MAX_ROW_SIZE and os.access(path, os.R_OK)
            digest.update(ascii((row.value, file_digest(path) if is_read else row.size)).encode())
        return digest.hexdigest()

    def check_unchanged(self) -> None:
        """A file that is added during the run is left out, and `read` notices a removed one."""

    def _size_of(self, name: str) -> int:
        try:
            return (self.path / name).stat().st_size
        except OSError:  # `read` reports it.
            return 0
