"""The attention keys and values of a batch whose rows join and leave, in preallocated tensors.

Rows are aligned on the right, as left padding would align them. So all rows write to the same
column, and sliding windows and relative positions see true distances.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

Past = list[torch.Tensor]
"""One sequence's keys and values, layer by layer. Each has the shape (heads, tokens, size)."""

_ROW_MULTIPLE = 4


class KeyValues:
    """A step writes one column in place. The tensors are copied only to change their size."""

    def __init__(self, spare_columns: int) -> None:
        self.lengths: list[int] = []
        self._spare_columns = spare_columns
        self._tensors: list[torch.Tensor] = []
        self._end = 0

    def make_room(self, past: Past) -> None:
        """Allocate what `add` needs. If this fails, nothing has changed."""
        rows, length = len(self.lengths) + 1, past[0].shape[1]
        if not self._tensors or rows > len(self._tensors[0]) or length > self._end:
            self._resize(past, rows, max([length, *self.lengths]))

    def add(self, past: Past) -> None:
        row, start = len(self.lengths), self._end - past[0].shape[1]
        for tensor, own in zip(self._tensors, past):
            tensor[row, :, :start] = 0  # A mask would not hide an earlier row's NaN.
            tensor[row, :, start : self._end] = own
        self.lengths.append(past[0].shape[1])

    def copy_of(self, row: int) -> Past:
        start = self._end - self.lengths[row]
        return [tensor[row, :, start : self._end].clone() for tensor in self._tensors]

    def remove(self, row: int) -> None:
        """Put the last row in this row's place."""
        length = self.lengths.pop()
        if row < len(self.lengths):
            self.lengths[row] = length
            for tensor in self._tensors:
                tensor[row] = tensor[len(self.lengths)]

    def prepare_step(self) -> None:
        """Make room for one more column, and give back memory that departed rows have left."""
        rows, width = len(self.lengths), max(self.lengths)
        held_rows, _, columns, _ = self._tensors[0].shape
        is_full = self._spare_columns and self._end == columns
        if is_full or held_rows * columns > 3 * rounded_rows(rows) * (width + self._spare_columns):
            self._resize([tensor[0] for tensor in self._tensors], rows, width)

    def finish_step(self) -> None:
        self._end += 1
        self.lengths = [length + 1 for length in self.lengths]

    def view(self, rows: slice) -> tuple[DynamicCache, torch.Tensor]:
        """Return a cache that shares these rows' memory, and its attention mask."""
        new = 1 if self._spare_columns else 0
        width = max(self.lengths[rows])
        views = [each[rows, :, self._end - width : self._end + new] for each in self._tensors]
        cache = DynamicCache()
        cache.layers = [_InPlaceLayer(*pair, width) for pair in zip(views[::2], views[1::2])]
        padding = torch.tensor([[width - length] for length in self.lengths[rows]])
        return cache, (torch.arange(width + new) >= padding).long().to(views[0].device)

    def _resize(self, like: Past, rows: int, width: int) -> None:
        rows, columns = rounded_rows(rows), width + self._spare_columns
        tensors = [each.new_zeros(rows, len(each), columns, each.shape[2]) for each in like]
        used, kept = len(self.lengths), max(self.lengths, default=0)
        for new, old in zip(tensors, self._tensors):
            new[:used, :, width - kept : width] = old[:used, :, self._end - kept : self._end]
        self._tensors, self._end = tensors, width


def rounded_rows(rows: int) -> int:
    return rows if rows < _ROW_MULTIPLE else rows + -rows % _ROW_MULTIPLE


class _InPlaceLayer(DynamicLayer):  # type: ignore[misc,no-untyped-call,unused-ignore]
    """Writes a step's keys and values into the last column of its tensors."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        self.keys, self.values, self._length = keys, values, length
        self.dtype, self.device, self.is_initialized = keys.dtype, keys.device, True

    def get_seq_length(self) -> int:
        return self._length

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        keys: Any = self.keys
        values: Any = self.values
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        self._length += 1
        return keys, values


def cache_of(past: Past) -> DynamicCache:
    """Return a growing cache for one sequence. It keeps tokens that leave a sliding window."""
    cache = DynamicCache()
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
        cache.update(keys[None], values[None], layer)
    return cache


def past_of(cache: Any, row: int, columns: slice) -> Past:
    return [each[row, :, columns] for layer in cache.layers for each in (layer.keys, layer.values)]
