"""A flight recorder: what a worker had in hand, where the front can read it after a crash."""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

_HEAD = struct.Struct("QQd")  # A count of changes, the number of items, and the chunk's load
_ITEM = struct.Struct("QQ")  # A ticket, and a position in its request
_ONE_ITEM = struct.Struct(_HEAD.format + _ITEM.format)
_MOST_ITEMS = 65_536
_SIZE = _HEAD.size + _MOST_ITEMS * _ITEM.size
_LONGEST_STACKS = 200_000


class LastCall(NamedTuple):
    items: list[tuple[int, int]]
    """The ticket and position of each item that was inside the handler."""
    load: float


class Recorder:
    """Shared memory, so that a note costs no system call. Stacks follow it in the same file."""

    def __init__(self, fd: int = -1) -> None:
        """Without a file, it is for a worker on a thread of this process."""
        self.fd = fd
        if fd >= 0:
            os.ftruncate(fd, _SIZE)
            os.lseek(fd, _SIZE, os.SEEK_SET)
        self._memory = mmap.mmap(fd, _SIZE)
        self._changes = 0

    def note_item(self, ticket: int, position: int) -> None:
        self._changes += 1
        _ONE_ITEM.pack_into(self._memory, 0, self._changes, 1, 0, ticket, position)

    def note_chunk(self, items: Sequence[tuple[int, int]], load: float) -> None:
        self._changes += 1
        kept = items[:_MOST_ITEMS]
        for at, item in enumerate(kept):
            _ITEM.pack_into(self._memory, _HEAD.size + at * _ITEM.size, *item)
        _HEAD.pack_into(self._memory, 0, self._changes, len(kept), load)

    def note_rest(self) -> None:
        self.note_chunk((), 0)

    def pulse(self) -> int:
        """A number that changes for as long as the worker gets on with its work."""
        return int(_HEAD.unpack_from(self._memory)[0])

    def last_call(self) -> LastCall:
        _, count, load = _HEAD.unpack_from(self._memory)
        written = self._memory[_HEAD.size : _HEAD.size + count * _ITEM.size]
        return LastCall(list(_ITEM.iter_unpack(written)), load)

    def stacks(self) -> str:
        if self.fd < 0:
            return ""
        return os.pread(self.fd, _LONGEST_STACKS, _SIZE).decode(errors="replace").strip()
