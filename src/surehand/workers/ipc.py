"""How the front end and a worker communicate.

Messages are pickles on a private socket pair. A worker also keeps a record in shared memory of
what its handler is running, which the front end can still read after a crash.
"""

from __future__ import annotations

import asyncio
import mmap
import os
import pickle
import select
import socket
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from surehand.core.engine.scheduler import ChunkSize, Job
from surehand.core.errors import RequestError
from surehand.core.metrics.samples import MetricSample
from surehand.core.telemetry import RequestStats, Span

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 18

_RECORD_HEAD = struct.Struct("QQd")  # The heartbeat, the number of items, and the chunk's load
_HEARTBEAT = struct.Struct("Q")
_RECORD_ITEM = struct.Struct("QQ")  # A shard id, and the item's position in its request
_RECORD_OF_ONE = struct.Struct(_RECORD_HEAD.format + _RECORD_ITEM.format)
_MAX_RECORDED_ITEMS = 65_536
_AUDIT_LOAD = -1  # In place of a chunk's load, this marks a call that the audit makes.
_HISTORY = struct.Struct("dd?")  # The largest earlier chunk, and whether an item has ended
_HISTORY_AT = _RECORD_HEAD.size + _MAX_RECORDED_ITEMS * _RECORD_ITEM.size
_ASYNC_ITEM = struct.Struct("QQQ")  # Like an item, and then whether its async hook is running
_ASYNC_ITEM_AT = _HISTORY_AT + _HISTORY.size
_RECORD_BYTES = _ASYNC_ITEM_AT + _ASYNC_ITEM.size
_MAX_STACK_BYTES = 200_000


class RunShard(NamedTuple):
    """What a worker makes a `Job` of. A `Job` itself takes three times as long to pickle."""

    shard_id: int
    request_id: str
    headers: dict[str, str] | None
    is_traced: bool
    items: list[Any]
    parameters: Mapping[str, Any]
    deadline: float
    item_label: str
    positions: Sequence[int]
    alone: bool
    fails_items: bool
    streams: bool
    wants_usage: bool
    is_reader_behind: bool

    def to_job(self) -> Job:
        spans: list[Span] | None = [] if self.is_traced else None
        return Job(
            self.items,
            self.parameters,
            self.deadline,
            self.item_label,
            RequestStats(self.request_id, request_headers=self.headers or {}, spans=spans),
            self.positions,
            self.alone,
            self.fails_items,
            self.streams,
            self.wants_usage,
            self.is_reader_behind,
        )


class CancelShard(NamedTuple):
    shard_id: int


class PauseShard(NamedTuple):
    """Stops or resumes the streams of a shard, as its reader falls behind or catches up."""

    shard_id: int
    is_paused: bool


class PostponeAudit(NamedTuple):
    until: float
    """By `time.monotonic`."""


class ChangeSettings(NamedTuple):
    """New values of `max_batch_size` and `max_batch_cost`, for a worker that is idle."""

    values: dict[str, Any]


class StartCall(NamedTuple):
    """A worker's `surehand.call`, which it makes on behalf of one of its shards."""

    call_id: int
    shard_id: int
    model: str
    items: list[Any]
    parameters: dict[str, Any]


class CancelCall(NamedTuple):
    call_id: int


class CallResult(NamedTuple):
    call_id: int
    outcome: bytes | RequestError
    """The answers as JSON, or the error."""


Command = (
    RunShard | CancelShard | PauseShard | ChunkSize | PostponeAudit | ChangeSettings | CallResult
)
"""What the front end sends. A `ChunkSize` is the recovery policy's limit on chunks.

A worker sends one `ModelInfo` or `SetupError`, and then `Update`s, `StartCall`s and `CancelCall`s.
"""


class ShardResult(NamedTuple):
    """A shard's new answers. A long shard sends several of these, so that a crash loses little."""

    shard_id: int
    answers: dict[int, Any]
    """Keyed by each item's position in its request."""
    done: bool
    error: RequestError | None
    started: float | None
    model_seconds: float
    spans: Sequence[Span] = ()
    pieces: Sequence[tuple[int, Any]] = ()
    """Each with its item's position. They come before the answers."""


Measurement = tuple[str, float, str]
"""The name of a `Metric`, a value and a label."""


class Update(NamedTuple):
    results: list[ShardResult]
    measurements: list[Measurement]
    samples: list[MetricSample]
    """Values of the metrics that the handler reports itself."""
    seconds_per_item: float

    def __reduce__(self) -> tuple[Any, ...]:
        """A named tuple takes several times as long as a plain one to pickle and to unpickle."""
        return _update_of, (list(map(tuple, self.results)), *self[1:])


def _update_of(results: list[tuple[Any, ...]], *rest: Any) -> Update:
    return Update(list(map(ShardResult._make, results)), *rest)


def frame_commands(commands: list[Command]) -> bytes:
    """Each `RunShard` goes as a plain tuple, which is quicker."""
    return frame([tuple(each) if type(each) is RunShard else each for each in commands])


def frame(message: object) -> bytes:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(content)) + content


async def receive(reader: asyncio.StreamReader) -> tuple[Any, int] | None:
    """Return a worker's next message and its size, or None once the worker has gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return pickle.loads(await reader.readexactly(length)), length
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


class CommandReader:
    """Reads the front end's frames in a worker. Each frame is a list of commands."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()

    def wait(self) -> None:
        if not self._buffer:
            self._fill(wait=True)

    def wait_or_wake(self, wake_fd: int, timeout: float) -> None:
        """Like `wait`, but return sooner if `wake_fd` can be read or the time has passed."""
        if not self._buffer:
            poller = select.poll()
            poller.register(self._connection, select.POLLIN)
            poller.register(wake_fd, select.POLLIN)
            poller.poll(1000 * timeout)

    def take(self) -> Iterator[Command]:
        """Yield the commands that have arrived, waiting only for a frame that is half read."""
        while self._buffer or self._fill(wait=False):
            (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
            for command in pickle.loads(self._read(length)):
                yield RunShard._make(command) if type(command) is tuple else command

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


class HandlerCall(NamedTuple):
    items: list[tuple[int, int]]
    """The shard id and position of each item that is inside the handler. Empty between calls."""
    load: float
    largest_before: ChunkSize
    """The most items and the largest load in the worker's earlier chunks with these parameters."""
    is_first: bool
    """Whether the worker has finished no other work."""
    is_audit: bool = False


def file_in_memory() -> IO[bytes]:
    """Return a file with no name that needs no disk space, unless this Python lacks the call."""
    if hasattr(os, "memfd_create"):  # Neither macOS nor conda's Python has it.
        return os.fdopen(os.memfd_create("surehand"), "w+b")
    return tempfile.TemporaryFile()


class CallRecord:
    """The handler's current call, in shared memory so that writing it costs no system call.

    When a worker hangs or crashes, its stack traces follow the record in the same file.
    """

    def __init__(self, fd: int = -1) -> None:
        """A worker that is a thread of this process needs no file."""
        self.fd = fd
        if fd >= 0:
            # Take the space now, or a full disk would later end this process with SIGBUS.
            with os.fdopen(fd, "wb", closefd=False) as file:
                file.seek(0)
                file.write(bytes(_RECORD_BYTES))
        self._memory = mmap.mmap(fd, _RECORD_BYTES)
        self._writes = 0
        self._has_results = False

    def close(self) -> None:
        """The mapping has a descriptor of its own."""
        self._memory.close()

    def write_item(self, shard_id: int, position: int) -> None:
        self._writes += 1
        _RECORD_OF_ONE.pack_into(self._memory, 0, self._writes, 1, 0, shard_id, position)

    def write_chunk(
        self, items: Sequence[tuple[int, int]], load: float, largest_before: ChunkSize
    ) -> None:
        self._writes += 1
        _HISTORY.pack_into(self._memory, _HISTORY_AT, *largest_before, self._has_results)
        kept = items[:_MAX_RECORDED_ITEMS]
        for at, item in enumerate(kept):
            _RECORD_ITEM.pack_into(self._memory, _RECORD_HEAD.size + at * _RECORD_ITEM.size, *item)
        _RECORD_HEAD.pack_into(self._memory, 0, self._writes, len(kept), load)

    def write_audit(self) -> None:
        self._writes += 1
        _RECORD_HEAD.pack_into(self._memory, 0, self._writes, 0, _AUDIT_LOAD)

    def write_async_item(self, shard_id: int, position: int, is_running: bool = True) -> None:
        """This has its own place, because the event loop runs beside the engine's thread."""
        _ASYNC_ITEM.pack_into(self._memory, _ASYNC_ITEM_AT, shard_id, position, is_running)

    def end_step(self, has_results: bool) -> None:
        if has_results and not self._has_results:
            self._has_results = True
            _HISTORY.pack_into(self._memory, _HISTORY_AT, 0, 0, True)
        self._writes += 1
        _RECORD_HEAD.pack_into(self._memory, 0, self._writes, 0, 0)

    def note_progress(self) -> None:
        """Change the heartbeat in the middle of a call."""
        self._writes += 1
        _HEARTBEAT.pack_into(self._memory, 0, self._writes)

    def heartbeat(self) -> int:
        """A number that keeps changing while the worker makes progress."""
        return int(_HEARTBEAT.unpack_from(self._memory)[0])

    def read(self) -> HandlerCall:
        _, count, load = _RECORD_HEAD.unpack_from(self._memory)
        written = self._memory[_RECORD_HEAD.size : _RECORD_HEAD.size + count * _RECORD_ITEM.size]
        most_items, most_load, has_results = _HISTORY.unpack_from(self._memory, _HISTORY_AT)
        items = list(_RECORD_ITEM.iter_unpack(written))
        shard_id, position, is_running = _ASYNC_ITEM.unpack_from(self._memory, _ASYNC_ITEM_AT)
        if is_running:  # Either thread may be the cause, but the chunk's size is not.
            both = list(dict.fromkeys([*items, (shard_id, position)]))
            return HandlerCall(both, 0, ChunkSize(), not has_results)
        largest = ChunkSize(most_items, most_load)
        return HandlerCall(items, load, largest, not has_results, is_audit=load == _AUDIT_LOAD)

    def stacks(self) -> str:
        if self.fd < 0:
            return ""
        return os.pread(self.fd, _MAX_STACK_BYTES, _RECORD_BYTES).decode(errors="replace").strip()
