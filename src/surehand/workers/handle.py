"""The front end's handle on one worker: its socket, the shards that it holds, and its health."""

from __future__ import annotations

import asyncio
import itertools
import os
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from surehand.core.engine.model_info import ModelInfo
from surehand.core.engine.watchdog import STALL_SIGNAL
from surehand.core.errors import SetupError
from surehand.core.logs import logger
from surehand.workers.calls import CallReceiver, RunCall
from surehand.workers.ipc import (
    CallRecord,
    CancelCall,
    CancelShard,
    Command,
    PauseShard,
    StartCall,
    Update,
    frame_commands,
    receive,
)
from surehand.workers.launch import LaunchedWorker, Launcher
from surehand.workers.recovery import STALL, WorkerExit, exit_reason_of
from surehand.workers.request import Shard

_EXIT_WAIT_SECONDS = 5  # A worker gets this long to run its clean-ups before it is killed.
_STACK_DUMP_SECONDS = 2
# The worker's own watchdog gets this head start, because it can tell a hang for certain.
_STALL_SLACK_SECONDS = 3
_HEARTBEAT_POLL_SECONDS = 0.25
_STREAM_BUFFER_BYTES = 1 << 20
_MIN_COMMANDS_PER_FRAME = 16


class WorkerHandle:
    def __init__(self, slot: int, stop_at_once: asyncio.Event, run_call: RunCall) -> None:
        self.slot = slot
        self.pid: int | None = None
        self.started_at = time.monotonic()
        self.load_seconds = 0.0
        self.stalled_seconds = 0.0
        """For how long the worker has had work and made no progress."""
        self.items_held = 0
        self.quarantined_held = 0
        self.has_answered = False
        self._stop_at_once = stop_at_once
        self._calls = CallReceiver(run_call)
        self._needs_headers = False
        self._next_shard_id = itertools.count()
        self._shards: dict[int, Shard] = {}
        self._shard_ids: dict[Shard, int] = {}
        self._outbox: list[Command] = []
        self._commands_per_frame = _MIN_COMMANDS_PER_FRAME
        self._has_new_commands = False
        self._has_stalled = False
        self._record: CallRecord | None = None
        self._writer: asyncio.StreamWriter

    async def run(
        self,
        launch: Launcher,
        on_ready: Callable[[ModelInfo], None],
        on_update: Callable[[Update], None],
        load_timeout: float | None,
    ) -> WorkerExit:
        """Start the worker, and return when it has exited. A failed load raises `SetupError`."""
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_connection(sock=ours, limit=_STREAM_BUFFER_BYTES)
        try:
            async with launch(theirs, self.slot) as worker:
                # A child that the handler forked may hold the socket open after the worker dies.
                worker.exit_code.add_done_callback(lambda _: _stop_reading(ours))
                loaded = await _wait_for_load(reader, load_timeout)
                try:
                    if isinstance(loaded, ModelInfo):
                        self._record, self.pid = worker.record, worker.pid
                        self._needs_headers = loaded.interface.needs_headers
                        self._commands_per_frame = max(
                            _MIN_COMMANDS_PER_FRAME, loaded.settings.max_batch_size
                        )
                        on_ready(loaded)
                        monitor = asyncio.ensure_future(self._detect_stall(worker, loaded, ours))
                        try:
                            while received := await receive(reader):
                                self._on_message(*received, on_update)
                        finally:
                            self._calls.cancel_all()
                            monitor.cancel()
                finally:
                    code = await self._wait_for_exit(worker)
                reason = STALL if self._has_stalled else exit_reason_of(code)
                if not isinstance(loaded, ModelInfo):
                    died = f"The worker {reason.description} while it loaded the model."
                    raise loaded or SetupError(died)
                self._charge_unfinished_call(self._shards)
                record = worker.record
                return WorkerExit(self.slot, reason, record.read(), record.stacks(), self._shards)
        finally:
            self._writer.transport.abort()

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    @property
    def items_in_handler(self) -> int:
        return len(self._record.read().items) if self._record else 0

    def send(self, command: Command) -> None:
        """The commands of one turn of the event loop go in one frame, so they can share a chunk."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(command)
        if len(self._outbox) >= self._commands_per_frame:
            self._flush()  # The worker can start on a burst while the rest of it is being read.

    def assign(self, shard: Shard) -> None:
        shard_id = next(self._next_shard_id)
        self.send(shard.to_command(shard_id, self._needs_headers))
        self._shards[shard_id], self._shard_ids[shard] = shard, shard_id
        self._count(shard, 1)

    def cancel(self, shard: Shard) -> None:
        """Drop the shard's remaining work, if this worker holds it."""
        if shard in self._shard_ids:
            self._charge_unfinished_call([self._shard_ids[shard]])
            self.send(CancelShard(self._shard_ids[shard]))
            self._forget(shard)

    def pause(self, shard: Shard, is_paused: bool) -> None:
        if shard in self._shard_ids:
            self.send(PauseShard(self._shard_ids[shard], is_paused))

    async def _wait_for_exit(self, worker: LaunchedWorker) -> int | None:
        """Close the socket, at which a worker exits, and return its exit code if it does so."""
        self._writer.transport.abort()
        if worker.pid:
            told_to_stop = asyncio.ensure_future(self._stop_at_once.wait())
            either: list[asyncio.Future[Any]] = [worker.exit_code, told_to_stop]
            try:
                ended, _ = await asyncio.wait(
                    either, timeout=_EXIT_WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            finally:
                told_to_stop.cancel()
            if not ended:
                message = "Worker %d had not exited after %g s, so it is being killed."
                logger.warning(message, self.slot, _EXIT_WAIT_SECONDS)
        return worker.exit_code.result() if worker.exit_code.done() else None

    def _flush(self) -> None:
        commands, self._outbox = self._outbox, []
        if commands and self.is_open:
            self._has_new_commands = True
            self._writer.write(frame_commands(commands))

    def _on_message(
        self,
        message: Update | StartCall | CancelCall,
        size: int,
        on_update: Callable[[Update], None],
    ) -> None:
        if isinstance(message, Update):
            on_update(message)
            self._deliver(message, size)
        elif isinstance(message, CancelCall):
            self._calls.cancel(message.call_id)
        elif shard := self._shards.get(message.shard_id):  # Otherwise its hook is being cancelled.
            self._calls.start(shard.request, message, self.send)

    def _deliver(self, update: Update, size: int) -> None:
        for result in update.results:
            self.has_answered = self.has_answered or bool(result.answers)
            if shard := self._shards.get(result.shard_id):
                shard.request.answer_bytes += size // len(update.results)
                shard.request.add_result(shard, result)
                if result.done:
                    self._forget(shard)

    def _forget(self, shard: Shard) -> None:
        del self._shards[self._shard_ids.pop(shard)]
        self._count(shard, -1)

    def _count(self, shard: Shard, sign: int) -> None:
        self.items_held += sign * len(shard.positions)
        if shard.is_quarantined:
            self.quarantined_held += sign

    def _charge_unfinished_call(self, shard_ids: Iterable[int]) -> None:
        """A worker reports only calls that end, so a hung one would count as queue time."""
        if not self._record or not self.stalled_seconds:
            return
        in_handler = {shard_id for shard_id, _ in self._record.read().items}
        for shard_id in in_handler.intersection(shard_ids):
            stats = self._shards[shard_id].request.stats
            stats.started = stats.started or time.monotonic() - self.stalled_seconds
            stats.model_seconds += self.stalled_seconds

    async def _detect_stall(
        self, worker: LaunchedWorker, info: ModelInfo, connection: socket.socket
    ) -> None:
        """End a worker that its own watchdog cannot: one that is frozen, or has lost its timer."""
        if not worker.pid:
            return
        limit = info.settings.chunk_timeout + _STALL_SLACK_SECONDS
        heartbeat, last_progress = -1, time.monotonic()
        while self.stalled_seconds < limit:
            await asyncio.sleep(_HEARTBEAT_POLL_SECONDS)
            has_work = self._shards or self._has_new_commands or worker.record.read().items
            if heartbeat != worker.record.heartbeat() or not has_work:
                heartbeat, last_progress = worker.record.heartbeat(), time.monotonic()
                self._has_new_commands = False
                self.stalled_seconds = 0.0
            else:
                self.stalled_seconds = time.monotonic() - last_progress
        self._has_stalled = True
        with suppress(ProcessLookupError):
            os.kill(worker.pid, STALL_SIGNAL)
            os.kill(worker.pid, signal.SIGCONT)
        await asyncio.sleep(_STACK_DUMP_SECONDS)
        _stop_reading(connection)


async def _wait_for_load(
    reader: asyncio.StreamReader, timeout: float | None
) -> ModelInfo | SetupError | None:
    """Return None if the worker exits without saying why."""
    # Before Python 3.12, `wait_for` loses a cancellation that comes just as the message does.
    receiving = asyncio.ensure_future(receive(reader))
    try:
        done, _ = await asyncio.wait([receiving], timeout=timeout)
    finally:
        receiving.cancel()
    if not done:
        raise SetupError(f"The load had not ended after {timeout:.0f} s. The log shows where.")
    received = receiving.result()
    return received[0] if received else None


def _stop_reading(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)
