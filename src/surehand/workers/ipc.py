"""The messages between the front and a worker: pickles on a private socket pair."""

from __future__ import annotations

import asyncio
import pickle
import socket
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from surehand.core.engine.job import Job
from surehand.core.errors import RequestError
from surehand.core.telemetry.metrics import Sample

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 18


class Run(NamedTuple):
    ticket: int
    job: Job


class Cancel(NamedTuple):
    ticket: int


class LowerBudget(NamedTuple):
    """The worker before this one was killed inside a chunk of this load."""

    failed_load: float


class Reply(NamedTuple):
    """A job's new answers. A long job sends them as it goes, so that a crash loses few."""

    ticket: int
    answers: dict[int, Any]
    """By their items' positions in the request."""
    done: bool
    error: RequestError | None
    started: float | None
    model_seconds: float


class Update(NamedTuple):
    replies: list[Reply]
    measurements: list[tuple[str, float]]
    samples: list[Sample]
    seconds_per_item: float


def frame(message: object) -> bytes:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(content)) + content


async def receive(reader: asyncio.StreamReader) -> tuple[Any, int] | None:
    """The next message and its size, or None once the other end has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return pickle.loads(await reader.readexactly(length)), length
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class Inbox:
    """A worker's way to receive. Each frame is a list of messages."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()

    def wait(self) -> None:
        if not self._buffer:
            self._fill(wait=True)

    def take(self) -> Iterator[Any]:
        """Every message that has arrived. One that has begun to arrive is waited for."""
        while self._buffer or self._fill(wait=False):
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            yield from pickle.loads(self._read(length))

    def _read(self, count: int) -> bytearray:
        while len(self._buffer) < count:
            self._fill(wait=True)
        content = self._buffer[:count]
        del self._buffer[:count]
        return content

    def _fill(self, wait: bool) -> bool:
        try:
            received = self._connection.recv(_READ_BYTES, 0 if wait else socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        if not received:
            raise ConnectionResetError
        self._buffer += received
        return True
