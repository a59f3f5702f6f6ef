"""Reading CSV and TSV as programs and spreadsheets save them."""

from __future__ import annotations

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from surehand.core.errors import InvalidInput, RequestError, SetupError, counted
from surehand.scoring.rows import (
    MAX_ROW_SIZE,
    UNDECODED,
    Input,
    Row,
    check_decoded,
    normalize_title,
    read_lines,
)

_DELIMITERS = "\t;,|"  # In a tie the first wins, as a comma is the likeliest to be part of a text.
# For a file of one column, whose texts may hold any delimiter. Decoding never gives this one.
_NO_DELIMITER = "\ud800"
_DECLARATION = re.compile(r'"?sep=([^\n"])"?\s*', re.IGNORECASE)
_QUOTING = "Put double quotes around the whole cell, and write each one inside it twice"
_MAX_TITLE_LINES = 100
_MAX_REREADS = 10
"""How many times over a file may be read while its stray quotes are sorted out."""


class _Record(NamedTuple):
    line: int
    cells: list[str]
    text: str
    has_bad_quote: bool = False


class DelimitedInput(Input):
    is_table = True

    def __init__(self, path: Path, columns: Sequence[str], has_header: bool = True) -> None:
        super().__init__(path)
        csv.field_size_limit(MAX_ROW_SIZE)
        self.has_header = has_header
        self._top = 0
        """How many lines come before the first row."""
        self._read_titles(columns)
        self.count = 0
        for number, record in enumerate(self._records(), 1):
            if record.text.strip("\n " + self.delimiter):  # Sheets often end in empty rows.
                self.count = number

    def _read_titles(self, columns: Sequence[str]) -> None:
        declared = None
        for line in read_lines(self.path):
            if match := _DECLARATION.fullmatch(line):
                declared = match[1]
            elif line.strip("\n " + _DELIMITERS):
                break
            self._top += 1
        lines = list(itertools.islice(self._lines(), _MAX_TITLE_LINES))
        if not lines:
            raise SetupError(f"{self.path} is empty: it has no titles and no rows.")
        if "\0" in lines[0]:
            raise SetupError(f"{self.path} is not text. Save it as CSV in UTF-8.")
        has_tabs = self.path.suffix.lower() != ".csv" and ("\t" in lines[0] or not self.has_header)
        choices = declared or ("\t" if has_tabs else _DELIMITERS)
        wanted = {normalize_title(part) for each in columns for part in (each, *each.split("=", 1))}
        found = [_first_record(lines, each) for each in (*choices, _NO_DELIMITER)]

        def fit(candidate: tuple[str, list[str], int]) -> tuple[float, int]:
            delimiter, titles, _ = candidate
            if not self.has_header:
                return _count_alike(lines, delimiter, len(titles)), len(titles)
            # Otherwise `--column id,text` would turn a table into one column with that title.
            matches = wanted.intersection(map(normalize_title, titles)) if titles[1:] else ()
            return len(matches), len(titles)

        delimiter, titles, height = max(found, key=fit)
        if not titles or (self.has_header and UNDECODED.search("".join(titles))):
            cure = "is not in the UTF-8 encoding. Save it as UTF-8" if titles else 'has a stray "'
            raise SetupError(f"The first row of {self.path} {cure}.")
        self.delimiter = delimiter if len(titles) > 1 else _NO_DELIMITER
        self.titles = titles if self.has_header else [str(at + 1) for at in range(len(titles))]
        # People who type "id, text" go on to type "1, good".
        is_spaced = titles[0][:1] != " " and all(each.startswith(" ") for each in titles[1:])
        self._skips_spaces = self.has_header and len(titles) > 1 and is_spaced
        self._top += height if self.has_header else 0

    def _lines(self) -> Iterator[str]:
        return itertools.islice(read_lines(self.path), self._top, None)

    def rows(self) -> Iterator[Row]:
        width = len(self.titles)
        for record in itertools.islice(self._records(), self.count):
            cells = record.cells or [""]
            error = check_decoded(record.text, record.line)
            if record.has_bad_quote or len(cells) < width or any(cells[width:]):
                error = self._misfit(record)
                # The last cell keeps whatever has no column, so that an output loses nothing.
                cells = [*cells[: width - 1], self.delimiter.join(cells[width - 1 :])]
                cells += [""] * (width - len(cells))
            elif width > 1 and not "".join(cells).strip():
                error = InvalidInput(f"line {record.line} has only empty cells")
            yield Row(cells[:width], len(record.text), error)

    def cells(self, row: Row) -> list[Any]:
        return list(row.value)

    def _misfit(self, record: _Record) -> RequestError:
        if record.has_bad_quote:
            return InvalidInput(f"line {record.line} has a stray or unclosed quote. {_QUOTING}")
        return InvalidInput(
            f"line {record.line} has {counted(len(record.cells), 'cell')}, and the first row has "
            f"{len(self.titles)}. Put double quotes around a text that holds a line break or "
            f"{self.delimiter!r}"
        )

    def _records(self) -> Iterator[_Record]:
        """Yield the rows. In a table of several columns, a blank line is not one."""
        lines, number = _RereadableLines(self._lines()), self._top + 1
        reader = csv.reader(
            lines, delimiter=self.delimiter, strict=True, skipinitialspace=self._skips_spaces
        )
        is_wide = len(self.titles) > 1
        while True:
            lines.taken.clear()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                record = self._first_line_alone(lines, number)
            else:
                if self.delimiter == "\t" and lines.taken[1:] and self._are_rows(lines.taken):
                    record = self._first_line_alone(lines, number)
                else:
                    record = _Record(number, cells, "".join(lines.taken))
            number += len(lines.taken)
            repeats_titles = self.has_header and record.cells == self.titles  # In joined files.
            if not is_wide or (record.text.strip("\n ") and not repeats_titles):
                yield record

    def _are_rows(self, lines: Sequence[str]) -> bool:
        """Whether each line has as many cells as a whole row, if its quotes are not special."""
        delimiters = len(self.titles) - 1
        return delimiters > 0 and all(line.count(self.delimiter) == delimiters for line in lines)

    def _first_line_alone(self, lines: _RereadableLines, number: int) -> _Record:
        """Keep a stray quote to its own line, or stop if it is unclear where that row ends."""
        first, *others = lines.taken
        following = list(itertools.islice(filter(str.strip, others), 1))
        is_whole = len(self.titles) > 1 and all(
            line.count(self.delimiter) >= len(self.titles) - 1 for line in (first, *following)
        )
        if (following and not is_whole) or lines.reread > _MAX_REREADS * lines.read + MAX_ROW_SIZE:
            one_column = "" if self.titles[1:] else ", or give the texts as a .txt file"
            raise SetupError(
                f"{self.path}, line {number}: a quote is not closed, so the rows after it cannot "
                f"be told apart. {_QUOTING}{one_column}."
            )
        lines.put_back_all_but_first()
        # Programs that write tabs, or one text on each line, seldom quote: a quote is just text.
        is_fault = self.delimiter not in ("\t", _NO_DELIMITER)
        return _Record(number, first.rstrip("\n").split(self.delimiter), first, is_fault)


def _first_record(lines: Sequence[str], delimiter: str) -> tuple[str, list[str], int]:
    """Return the delimiter, the cells that it gives, and the number of lines that they take."""
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        return delimiter, next(reader), reader.line_num
    except csv.Error:
        return delimiter, [], 0


def _count_alike(lines: Sequence[str], delimiter: str, width: int) -> float:
    """Count the rows as wide as the first. One column fits any file, so it counts as half."""
    try:
        widths = [len(row) for row in csv.reader(lines, delimiter=delimiter) if row]
    except csv.Error:
        return 0
    return widths.count(width) if width > 1 else len(widths) / 2


class _RereadableLines:
    """Feeds `csv.reader`, and can feed it again the lines that an unclosed quote has swallowed."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.taken: list[str] = []
        self.read = self.reread = 0
        """Both count characters."""
        self._lines = lines
        self._put_back: deque[str] = deque()

    def __iter__(self) -> _RereadableLines:
        return self

    def __next__(self) -> str:
        if self._put_back:
            line = self._put_back.popleft()
            self.reread += len(line)
        else:
            line = next(self._lines)
            self.read += len(line)
        self.taken.append(line)
        return line

    def put_back_all_but_first(self) -> None:
        self._put_back.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
