"""Reading a file of the user's own inputs: a text on each line, a table, or JSON Lines."""

from __future__ import annotations

import csv
import io
import itertools
import json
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

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_LINES = 1_000_000  # A table's cell may span many lines.
_RECORD_START = re.compile(r'\s*(\{\s*"|\[\s*["\[{])')


class Sample(NamedTuple):
    line: int
    item: Any


def read_samples(path: Path, column: str | None = None, needs_two: bool = True) -> list[Sample]:
    """Return each distinct item once, so that the search and held-out sets cannot overlap."""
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
    for number, line in lines:
        try:
            parsed.append(Sample(number, parse_json(line)))
        except RequestError as error:
            if path.suffix.lower() in _JSON_SUFFIXES or _RECORD_START.match(lines[0].item):
                raise SetupError(
                    f"{path}, line {number}: {error}. JSON Lines has one whole item on each line."
                ) from None
            return None
    return parsed
