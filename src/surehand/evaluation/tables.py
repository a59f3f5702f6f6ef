"""Reading the column of texts from a CSV or TSV file."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from surehand.core.errors import SetupError, quote

_USUAL_TITLES = ("text", "sentence", "input", "content", "query", "question", "review")
_DELIMITERS = "\t;,|"
_ROWS_TO_COMPARE = 100
_MAX_LABEL_WORDS = 3
_NUMBER = re.compile(r"\s*-?[\d.]+\s*")
_NUMBER_OR_DATE = re.compile(r"[-\d.:/T ]+")


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_column(lines: Sequence[str], path: Path, column: str | None) -> Iterator[tuple[int, str]]:
    """Yield each text with its line number. `column` is a title, or a number from 1."""
    wanted = _title(column or "")
    titles = [wanted] if wanted and not wanted.isdecimal() else _USUAL_TITLES
    delimiter = _delimiter(lines, titles, may_guess=path.suffix.lower() != ".tsv")
    rows = _rows(lines, delimiter)
    if not rows:
        return
    top, index = _find_title(rows, titles) or (0, None)
    first = rows[top].cells
    if index is not None or _has_word_above_numbers(rows):
        rows = [row for row in rows[top:] if row.cells != first]  # Joined files repeat the header.
    if wanted.isdecimal():
        index = {str(at + 1): at for at in range(len(first))}.get(wanted)
    if index is None and not wanted and delimiter == "," and all(map(_may_be_prose, rows)):
        raise SetupError(
            f"{path} may have one text on each line, or several columns. For the first, rename it "
            "to end in .txt. For the second, give --column the number of the column of texts."
        )
    if index is None and (wanted or _starts_with_labels(rows, delimiter)):
        problem = (
            f"has no column {quote(column)}" if wanted else "seems to start with labels or ids"
        )
        raise SetupError(
            f"{path} {problem}. Give --column the title or number of the column of texts. "
            f"The first row is: {', '.join(map(quote, first[:8]))}."
        )
    index = index or 0
    for line, cells in rows:
        # A comma in a text without quotes moves the cells after it. Texts seldom hold a tab.
        if len(cells) <= index or (delimiter != "\t" and any(cells[len(first) :])):
            raise SetupError(
                f"{path}, line {line}: the first row has {len(first)} cells, and this one has "
                f"{len(cells)}. Put double quotes around a text with a line break or {delimiter!r}."
            )
        if cells[index].strip():
            yield line, cells[index]


def _title(cell: str) -> str:
    return cell.strip().casefold()


def _delimiter(lines: Sequence[str], titles: Sequence[str], may_guess: bool) -> str:
    """The delimiter that reveals a header, or else one that gives every row as many cells."""
    start = "".join(lines[: 10 * _ROWS_TO_COMPARE])
    tables = {each: _rows(lines, each, _ROWS_TO_COMPARE) for each in _DELIMITERS if each in start}
    for delimiter, rows in tables.items():
        if found := _find_title(rows, titles):
            if len(rows[found[0]].cells) > 1 and (may_guess or "\t" not in tables):
                return delimiter
            if found[0] == 0 and len(rows[0].cells) == 1:
                return "\t"
    for delimiter, rows in tables.items() if may_guess else ():
        widths = {len(row.cells) for row in rows}
        if len(widths) == 1 and widths != {1}:
            return delimiter
    return "\t"


def _rows(lines: Sequence[str], delimiter: str, limit: int | None = None) -> list[Row]:
    """The rows that are not blank.

    Spreadsheets quote their cells. In other files, a quotation mark is part of the text, and one
    that is never closed must not join rows. So if every line has as many tabs, it is read alone.
    """

    def filled(rows: Iterator[Row]) -> list[Row]:
        return list(itertools.islice((row for row in rows if "".join(row.cells).strip()), limit))

    counts = {line.count(delimiter) for line in lines if line.strip()}
    if delimiter != "\t" or len(counts) > 1 or counts == {0}:
        reader = csv.reader(lines, delimiter=delimiter, strict=True)
        with suppress(csv.Error):
            return filled(Row(reader.line_num - "".join(c).count("\n"), c) for c in reader)
    return filled(Row(number, _cells(line, delimiter)) for number, line in enumerate(lines, 1))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        return line.rstrip("\n").split(delimiter)


def _find_title(rows: list[Row], titles: Sequence[str]) -> tuple[int, int] | None:
    """The row and column of the first title. Rows of one cell, such as a caption, may be above."""
    wide = (at for at, row in enumerate(rows[:10]) if any(map(str.strip, row.cells[1:])))
    top = next(wide, 0)
    first = rows[top].cells if rows else []
    below = [row.cells for row in rows[top:] if row.cells != first]
    for index, cell in enumerate(first):
        # A word that comes again in its column, such as "question", is a label.
        if _title(cell) in titles and not any(each[index : index + 1] == [cell] for each in below):
            return top, index
    return None


def _has_word_above_numbers(rows: list[Row]) -> bool:
    columns = zip(*(reversed(row.cells) for row in rows[:_ROWS_TO_COMPARE]))
    return len(rows) > 1 and any(
        top.strip() and not _NUMBER.fullmatch(top) and all(map(_NUMBER.fullmatch, rest))
        for top, *rest in columns
    )


def _may_be_prose(row: Row) -> bool:
    """Programs write no space after the comma between two cells, and people do in a sentence."""
    return all(cell.startswith(" ") for cell in row.cells[1:])


def _starts_with_labels(rows: list[Row], delimiter: str) -> bool:
    """Whether the first column has numbers, or a few words beside a column of longer texts."""
    first, *others = list(itertools.zip_longest(*(row.cells for row in rows), fillvalue="")) or [()]
    if others and all(map(_NUMBER_OR_DATE.fullmatch, first[1:] or first)):
        return True
    longer = [each for each in others if sum(map(len, each)) > sum(map(len, first))]
    if longer and delimiter != "\t":  # A TSV of sentence pairs often has the shorter one first.
        return True
    words = max((len(cell.split()) for cell in first), default=0)
    if words <= _MAX_LABEL_WORDS and len(set(first)) <= len(first) / 2:
        return any(len(set(each)) > len(set(first)) for each in others)
    return words <= 1 and any(" " in cell.strip() for each in longer for cell in each)
