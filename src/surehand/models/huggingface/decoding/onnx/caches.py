"""The attention keys and values of a batch, in one array that ONNX Runtime writes in place.

Each row starts at the first column, and attention reads only as many columns as the row has.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from surehand.models.huggingface.decoding.caches import rounded_rows

Array = Any
"""Its shape is (2 * layers, rows, heads, tokens, size). One row's `past` lacks the second axis."""


def array_for(past: Array, rows: int, columns: int) -> Array:
    parts, heads, _, size = past.shape
    return np.zeros((parts, rows, heads, columns, size), np.float32)


class KeyValueArray:
    """Does for ONNX Runtime what `KeyValues` does for torch. It always has a column to write in."""

    def __init__(self, spare_columns: int) -> None:
        self.lengths: list[int] = []
        self.array: Array = None
        self._spare_columns = spare_columns

    def make_room(self, past: Array) -> None:
        """Allocate what `add` needs. If this fails, nothing has changed."""
        rows, length = len(self.lengths) + 1, past.shape[2]
        if self.array is None or rows > self.array.shape[1] or length >= self.array.shape[3]:
            self._resize(past, rows, max([length, *self.lengths]))

    def add(self, past: Array) -> None:
        self.array[:, len(self.lengths), :, : past.shape[2]] = past
        self.lengths.append(past.shape[2])

    def copy_of(self, row: int) -> Array:
        return self._past(row).copy()

    def remove(self, row: int) -> None:
        """Put the last row in this row's place."""
        last = self._past(len(self.lengths) - 1)
        length = self.lengths.pop()
        if row < len(self.lengths):
            self.array[:, row, :, :length] = last
            self.lengths[row] = length

    def prepare_step(self) -> None:
        """Make room for one more column, and give back memory that departed rows have left."""
        rows, width = len(self.lengths), max(self.lengths)
        _, held_rows, _, columns, _ = self.array.shape
        needed = rounded_rows(rows) * (width + self._spare_columns)
        if width == columns or held_rows * columns > 3 * needed:
            self._resize(self._past(0), rows, width)

    def finish_step(self) -> None:
        self.lengths = [length + 1 for length in self.lengths]

    def _past(self, row: int) -> Array:
        return self.array[:, row, :, : self.lengths[row]]

    def _resize(self, like: Array, rows: int, width: int) -> None:
        array = array_for(like, rounded_rows(rows), width + self._spare_columns)
        for row, length in enumerate(self.lengths):
            array[:, row, :, :length] = self._past(row)
        self.array = array
