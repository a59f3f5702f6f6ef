"""Reading the user's own inputs: a text on each line, a table, JSON Lines, or a folder of files."""

from __future__ import annotations

import csv
import io
import itertools
import json
import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from surehand.core.errors import RequestError, SetupError
from surehand.core.schema.text import parse_json
from surehand.evaluation.tables import read_column

MAX_BYTES = 100_000_000
MAX_ITEMS = 20_000
"""Later items are not read. This many can show an agreement of 99.98%."""
MAX_FOLDER_BYTES = 500_000_000
"""Of a larger folder, a random part is read."""

_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_LINES = 1_000_000  # A table's cell may span many lines.
_RECORD_START = re.compile(r'\s*(\{\s*"|\[\s*["\[{])')


class Sample(NamedTuple):
    line: int
    item: Any
    file: str = ""
    """The name, within its folder, of the file whose bytes are the item. It then has no line."""


def read_samples(path: Path, column: str | None = None, needs_two: bool = True) -> list[Sample]:
    """Return each distinct item once, so that the search and held-out sets cannot overlap."""
    if path.is_dir():
        return _read_folder(path, column)
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise SetupError(f"{path} is over {MAX_BYTES:,} bytes. A few thousand items are enough.")
    samples: dict[str, Sample] = {}
    for sample in itertools.islice(_parsed(_lines(content, path), path, column), MAX_ITEMS):
        samples.setdefault(json.dumps(sample.item), sample)
    if not samples and not needs_two:
        raise SetupError(f"{path} has no items. Put one on each line.")
    if len(samples) < 2 and needs_two:
        raise SetupError(f"{path} needs at least two different items, one on each line.")
    return list(samples.values())


def files_under(folder: Path, column: str | None) -> list[Path]:
    """Return the sorted names of the files in a folder and its subfolders, but for hidden ones."""
    if column is not None:
        raise SetupError(f"--column is for a table, and {folder} is a folder. Leave it out.")
    names = (file.relative_to(folder) for file in sorted(folder.rglob("*")) if file.is_file())
    return [name for name in names if not any(map(_is_hidden, name.parts))]


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _read_folder(folder: Path, column: str | None) -> list[Sample]:
    names = files_under(folder, column)
    # A data set often has a subfolder for each class, so its first files are not typical.
    random.Random(0).shuffle(names)
    files: dict[bytes, str] = {}
    room = MAX_FOLDER_BYTES
    for name in names[:MAX_ITEMS]:
        with (folder / name).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise SetupError(f"{folder / name} is over {MAX_BYTES:,} bytes. Move it elsewhere.")
        if (room := room - len(content)) < 0:
            break
        files.setdefault(content, str(name).encode(errors="replace").decode())
    if len(files) < 2:
        raise SetupError(f"{folder} needs at least two different files, with one item in each.")
    return sorted((Sample(0, *each) for each in files.items()), key=lambda sample: sample.file)


def _lines(content: bytes, path: Path) -> list[str]:
    not_text = SetupError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    # Where files were joined, each one's byte order mark starts a line.
    lines = (line.lstrip("\ufeff") for line in io.StringIO(text, newline=None))
    return list(itertools.islice(lines, _MAX_LINES))


def _parsed(lines: list[str], path: Path, column: str | None) -> Iterable[Sample]:
    suffix = path.suffix.lower()
    if column is not None and suffix in _JSON_SUFFIXES:
        raise SetupError(f"--column is for a table, and {path} is JSON Lines. Leave it out.")
    if column is None and suffix != ".tsv":
        numbered = (Sample(n, line.rstrip("\n")) for n, line in enumerate(lines, 1) if line.strip())
        texts = list(itertools.islice(numbered, MAX_ITEMS))
        items = _json_lines(texts, path)
        if items or suffix != ".csv":
            return items or texts
    csv.field_size_limit(MAX_BYTES)
    return itertools.starmap(Sample, read_column(lines, path, column))


def _json_lines(lines: list[Sample], path: Path) -> list[Sample] | None:
    """Parse each line, or return None if the file is not meant as JSON Lines."""
    parsed = []
    for number, line, _ in lines:
        try:
            parsed.append(Sample(number, parse_json(line)))
        except RequestError as error:
            if path.suffix.lower() in _JSON_SUFFIXES or _RECORD_START.match(lines[0].item):
                raise SetupError(
                    f"{path}, line {number}: {error}. JSON Lines has one whole item on each line."
                ) from None
            return None
    return parsed
