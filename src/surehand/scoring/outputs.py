"""Writing the input with its answers as added columns, in CSV or Parquet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from surehand.scoring.delimited import DelimitedInput
from surehand.scoring.inputs import JsonLinesInput
from surehand.scoring.rows import Input, encoding_of, normalize_title
from surehand.scoring.shapes import Shape, as_text, merge, shape_of

Results = Callable[[], Iterator[tuple[dict[str, Any], int]]]
"""Reads each row's result from the start, with its size."""
TableWriter = Callable[[IO[bytes], Input, Results], None]

_MAX_ANSWER_COLUMNS = 1000
# A spreadsheet runs a cell that starts like this, unless it is only a number.
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE_NUMBER = re.compile(r"\s*-(\d+([.,]\d+)*\.?|\.\d+)([eE][-+]?\d+)?%?\s*", re.ASCII)


class _AddedColumns:
    """Objects get a column for each key. Any other answers, or a mixture, share one column."""

    def __init__(self, results: Results, taken: Sequence[str]) -> None:
        whole: Shape = None
        by_key: dict[str, Shape] | None = {}
        for result, _ in results():
            answer = result.get("answer")
            whole = merge(whole, shape_of(answer))
            if type(answer) is dict and by_key is not None and len(by_key) <= _MAX_ANSWER_COLUMNS:
                for key, value in answer.items():
                    by_key[key] = merge(by_key.get(key), shape_of(value))
            elif answer is not None:
                by_key = None
        self._keys = list(by_key) if by_key and len(by_key) <= _MAX_ANSWER_COLUMNS else []
        titles = [f"answer_{key}" for key in self._keys] or ["answer"]
        self.titles = _unused([*map(as_text, titles), "error", "code"], taken)
        self.shapes = [*(by_key.values() if by_key and self._keys else [whole]), "text", "text"]

    def cells(self, result: dict[str, Any]) -> list[Any]:
        answer = result.get("answer")
        values = map((answer or {}).get, self._keys) if self._keys else [answer]
        return [*values, result.get("error"), result.get("code")]


def _unused(titles: Iterable[str], taken: Iterable[str]) -> list[str]:
    """Give a title that is taken a number, as in `error_2`."""
    known, chosen = set(map(normalize_title, taken)), []
    for title in titles:
        candidate, number = title, 1
        while normalize_title(candidate) in known:
            number += 1
            candidate = f"{title}_{number}"
        known.add(normalize_title(candidate))
        chosen.append(candidate)
    return chosen


def write_csv(file: IO[bytes], source: Input, results: Results) -> None:
    added = _AddedColumns(results, source.titles)
    # Excel reads a file as UTF-8 only if it has a byte order mark, and writes one itself.
    is_from_excel = isinstance(source, DelimitedInput) and encoding_of(source.path) != "utf-8"
    text = io.TextIOWrapper(file, "utf-8-sig" if is_from_excel else "utf-8", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, [*source.titles, *added.titles]))
    for row, (result, _) in zip(source.rows(), results()):
        writer.writerow(map(_csv_cell, [*source.cells(row), *added.cells(result)]))
    text.detach()


def _csv_cell(value: Any) -> str:
    if value is None or value != value:
        return ""
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def write_parquet(file: IO[bytes], source: Input, results: Results) -> None:
    from surehand.scoring import parquet

    added = _AddedColumns(results, source.titles)
    if isinstance(source, parquet.ParquetInput):
        answers = ((added.cells(result), size) for result, size in results())
        parquet.write_parquet(file, added.titles, added.shapes, answers, source)
        return
    shapes: list[Shape] = ["text"] * len(source.titles)
    if isinstance(source, JsonLinesInput):
        shapes = [None] * len(source.titles)
        for row in source.rows():
            shapes = list(map(merge, shapes, map(shape_of, source.cells(row))))
    rows = (
        ([*source.cells(row), *added.cells(result)], size + (0 if row.file else row.size))
        for row, (result, size) in zip(source.rows(), results())
    )
    # Unlike CSV, Parquet cannot be read back if two columns have one title.
    titles = _unused(map(as_text, [*source.titles, *added.titles]), [])
    parquet.write_parquet(file, titles, [*shapes, *added.shapes], rows)


TABLE_WRITERS: dict[str, TableWriter] = {".csv": write_csv, ".parquet": write_parquet}
