"""Reading a file of the user's own inputs: a text on each line, TSV, or JSON Lines."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from surehand.core.errors import RequestError, SetupError
from surehand.core.schema.text import parse_json

MAX_BYTES = 100_000_000
MAX_ITEMS = 20_000
"""Later lines are not read. This many can show an agreement of 99.98%."""

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_USUAL_TITLES = ("text", "sentence", "input", "content", "query", "question", "review")
_ROWS_TO_COMPARE = 100
_NUMBER = re.compile(r"\s*-?[\d.]+\s*")
_RECORD_START = re.compile(r'\s*(\{\s*"|\[\s*["\[{])')


class Sample(NamedTuple):
    line: int
    item: Any


def read_samples(path: Path) -> list[Sample]:
    """Return each distinct item once, so that the search and held-out sets cannot overlap."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise SetupError(f"{path} is over {MAX_BYTES:,} bytes. A few thousand items are enough.")
    samples: dict[str, Sample] = {}
    for sample in _parsed(_lines(content, path), path):
        samples.setdefault(json.dumps(sample.item), sample)
    if len(samples) < 2:
        raise SetupError(f"{path} needs at least two different items, one on each line.")
    return list(samples.values())


def _lines(content: bytes, path: Path) -> list[Sample]:
    """Return the lines that are not blank."""
    not_text = SetupError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    # Where files were joined, each one's byte order mark starts a line.
    lines = (line.rstrip("\n").lstrip("\ufeff") for line in io.StringIO(text, newline=None))
    numbered = (Sample(number, line) for number, line in enumerate(lines, 1) if line.strip())
    return list(itertools.islice(numbered, MAX_ITEMS))


def _cells(line: str) -> list[str]:
    """Spreadsheets quote their cells. In other files, a quotation mark is part of the text."""
    try:
        return next(csv.reader([line], csv.excel_tab, strict=True))
    except csv.Error:
        return line.split("\t")


def _has_header(rows: list[list[str]]) -> bool:
    """Whether the first row has a usual title, or a word above a column of numbers."""
    if rows[0][0].strip().lower() in _USUAL_TITLES:
        return True
    columns = zip(*(reversed(row[1:]) for row in rows[:_ROWS_TO_COMPARE]))
    return len(rows) > 1 and any(
        top.strip() and not _NUMBER.fullmatch(top) and all(map(_NUMBER.fullmatch, rest))
        for top, *rest in columns
    )


def _parsed(lines: list[Sample], path: Path) -> list[Sample]:
    suffix = path.suffix.lower()
    if suffix == ".tsv":
        rows = [_cells(line) for _, line in lines]
        samples = [Sample(number, row[0]) for (number, _), row in zip(lines, rows)]
        return samples[1:] if rows and _has_header(rows) else samples
    parsed = []
    for number, line in lines:
        try:
            parsed.append(Sample(number, parse_json(line)))
        except RequestError as error:
            if suffix in _JSON_SUFFIXES or _RECORD_START.match(lines[0].item):
                raise SetupError(
                    f"{path}, line {number}: {error}. JSON Lines has one whole item on each line."
                ) from None
            return lines
    return parsed
