"""A file of the person's own inputs: a text on each line, or JSON Lines."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from surehand.core.errors import RequestError, SetupError
from surehand.core.schema.text import decode_text, parse_json

MAX_BYTES = 100_000_000
MAX_ITEMS = 20_000
"""Later lines are not read. This many can show an agreement of 99.98%."""

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_QUOTED_CELL = re.compile(r'"([^"]*(?:""[^"]*)*)"(?:\t|$)')  # As spreadsheets write one
_USUAL_TITLES = ("text", "sentence", "input", "content", "query", "question", "review")
_ROWS_TO_COMPARE = 100
_NUMBER = re.compile(r"\s*-?[\d.]+\s*")
_RECORD_START = re.compile(r'\s*(\{\s*"|\[\s*["\[{])')


class Sample(NamedTuple):
    line: int
    item: Any


def read_samples(path: Path) -> list[Sample]:
    """Each distinct item once: one seen in the search must not come again among the held-out."""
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
    try:
        text = decode_text(content)
    except RequestError:
        text = "\0"
    if "\0" in text:
        raise SetupError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.")
    lines: list[Sample] = []
    number, position = 1, 0
    for match in re.finditer(r"[^\r\n]+", text):  # splitlines would also cut inside a text.
        gap = text[position : match.start()]
        number += len(gap) - gap.count("\r\n")
        position = match.end()
        line = match[0].lstrip("\ufeff")  # Files that were joined each bring a mark.
        if line.strip():
            lines.append(Sample(number, line))
        if len(lines) == MAX_ITEMS:
            break
    return lines


def _first_cell(line: str) -> str:
    quoted = _QUOTED_CELL.match(line)
    return quoted[1].replace('""', '"') if quoted else line.partition("\t")[0]


def _has_titles(lines: list[Sample]) -> bool:
    """The first row has a usual title, or a word above a column that is otherwise numbers."""
    if _first_cell(lines[0].item).strip().lower() in _USUAL_TITLES:
        return True
    # From the right, since a quoted text may hold tabs.
    rows = (reversed(line.split("\t")[1:]) for _, line in lines[:_ROWS_TO_COMPARE])
    return len(lines) > 1 and any(
        top.strip() and not _NUMBER.fullmatch(top) and all(map(_NUMBER.fullmatch, rest))
        for top, *rest in zip(*rows)
    )


def _parsed(lines: list[Sample], path: Path) -> list[Sample]:
    suffix = path.suffix.lower()
    if suffix == ".tsv":
        cells = [Sample(number, _first_cell(line)) for number, line in lines]
        return cells[1:] if lines and _has_titles(lines) else cells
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
