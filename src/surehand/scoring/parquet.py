"""Reading and writing Parquet, a few rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

from surehand.core.errors import InvalidInput, SetupError, summarize
from surehand.core.schema.answers import UnsendableAnswer, to_jsonable
from surehand.scoring.rows import Input, Row, in_batches
from surehand.scoring.shapes import Shape, as_text

if not find_spec("pyarrow"):
    raise SetupError(
        'Parquet needs pyarrow: run `pip install pyarrow`, or install surehand with its "parquet" '
        "extra."
    )

import pyarrow as pa
import pyarrow.parquet as pq

_BATCH_ROWS = 1024
_BATCH_BYTES = 4_000_000
_GROUP_ROWS = 32_768
_GROUP_BYTES = 16_000_000
_TYPES = {"bool": pa.bool_(), "int": pa.int64(), "big": pa.int64(), "float": pa.float64()}


class ParquetInput(Input):
    is_table = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            # Without a buffer, a whole row group is read at once, and that may be the whole file.
            self._file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None
        self.schema = self._file.schema_arrow
        self.titles, self.count = list(self.schema.names), self._file.metadata.num_rows

    def batches(self) -> Iterator[Any]:
        metadata = self._file.metadata
        size = sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups))
        rows = max(1, min(_BATCH_ROWS, _BATCH_BYTES * self.count // max(1, size)))
        try:
            yield from self._file.iter_batches(rows, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def rows(self) -> Iterator[Row]:
        for batch in self.batches():
            columns, size = _Columns(batch), batch.nbytes // max(1, batch.num_rows)
            for index in range(batch.num_rows):
                yield Row(_Cells(columns, index), size)

    def cells(self, row: Row) -> list[Any]:
        return [row.value.shown(column) for column in range(len(self.titles))]

    def _damaged(self, error: Exception) -> SetupError:
        return SetupError(f"{self.path} is damaged, or is not Parquet ({summarize(error)}).")


class _Columns(dict[int, list[Any]]):
    """A batch's columns as Python values. Only those that are read are converted."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def __missing__(self, index: int) -> list[Any]:
        self[index] = values = [_plain(each) for each in self._batch.column(index)]
        return values


def _plain(scalar: Any) -> Any:
    try:
        value = scalar.as_py()
    except (ValueError, OverflowError) as error:  # Such as text that is not UTF-8.
        return InvalidInput(f"a cell cannot be read ({summarize(error)})")
    try:
        return to_jsonable(value)
    except UnsendableAnswer:
        return str(value)


class _Cells:
    def __init__(self, columns: _Columns, index: int) -> None:
        self._columns, self._index = columns, index

    def __getitem__(self, column: int) -> Any:
        value = self._columns[column][self._index]
        if isinstance(value, InvalidInput):
            raise value
        return value

    def shown(self, column: int) -> Any:
        value = self._columns[column][self._index]
        return None if isinstance(value, InvalidInput) else value


def write_parquet(
    file: IO[bytes],
    titles: Sequence[str],
    shapes: Sequence[Shape],
    rows: Iterable[tuple[list[Any], int]],
    copied: ParquetInput | None = None,
) -> None:
    """Write rows, each with its size. The columns of `copied` go first, in their own types."""
    fields = [pa.field(title, _type_of(shape)) for title, shape in zip(titles, shapes)]
    schema = pa.schema([*copied.schema, *fields], copied.schema.metadata) if copied else None
    schema = schema or pa.schema(fields)

    def batches() -> Iterator[Any]:
        remaining = iter(rows)
        sources: Iterable[Any] = copied.batches() if copied else [None]
        for source in sources:
            start = 0
            beside = itertools.islice(remaining, source.num_rows if copied else None)
            for part in in_batches(beside, itemgetter(1), _BATCH_ROWS, _BATCH_BYTES):
                before = source.slice(start, len(part)).columns if copied else []
                added = map(_array, zip(*(cells for cells, _ in part)), shapes)
                yield pa.record_batch([*before, *added], schema=schema)
                start += len(part)

    with pq.ParquetWriter(file, schema) as writer:
        group: list[Any] = []
        count = size = 0
        for batch in batches():
            group.append(batch)
            count, size = count + batch.num_rows, size + batch.nbytes
            if count >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, count, size = [], 0, 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _type_of(shape: Shape) -> Any:
    if isinstance(shape, tuple):
        return pa.list_(_type_of(shape[0]))
    return _TYPES.get(shape or "", pa.string())


def _array(values: Sequence[Any], shape: Shape) -> Any:
    return pa.array([_fitted(each, shape) for each in values], _type_of(shape))


def _fitted(value: Any, shape: Shape) -> Any:
    if value is None or shape in _TYPES:
        return value
    if isinstance(shape, tuple):
        return value if shape[0] in _TYPES else [_fitted(each, shape[0]) for each in value]
    return as_text(value)
