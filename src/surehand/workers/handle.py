"""One worker, as the front sees it."""

from __future__ import annotations

import asyncio
import itertools
import os
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from surehand.core.engine.model_info import ModelInfo
from surehand.core.engine.watchdog import STALL_SIGNAL
from surehand.core.errors import SetupError
from surehand.workers.ipc import Cancel, Run, Update, frame, receive
from surehand.workers.launch import Launch, Running
from surehand.workers.recorder import Recorder
from surehand.workers.recovery import STALL, WorkerExit, exit_reason_of
from surehand.workers.request import Shard

_EXIT_WAIT_SECONDS = 2
_STALL_SLACK_SECONDS = 3  # The worker's own timer goes first, since it knows a hang for certain.
_STREAM_BUFFER_BYTES = 1 << 20


class WorkerHandle:
    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.pid: int | None = None
        self.born = time.monotonic()
        self.still_seconds = 0.0
        """For how long it has had work and shown no sign of getting on."""
        self.items_held = 0
        self.suspects_held = 0
        self.has_answered = False
        self._next_ticket = itertools.count()
        self._pieces: dict[int, Shard] = {}
        self._tickets: dict[Shard, int] = {}
        self._outbox: list[object] = []
        self._was_sent_something = False
        self._has_stalled = False
        self._recorder: Recorder | None = None
        self._writer: asyncio.StreamWriter

    async def live(
        self,
        launch: Launch,
        on_ready: Callable[[ModelInfo], None],
        on_update: Callable[[Update], None],
        load_limit: float | None,
    ) -> WorkerExit:
        """The worker's whole life. A failed load raises `SetupError`."""
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_connection(sock=ours, limit=_STREAM_BUFFER_BYTES)
        try:
            async with launch(theirs, self.slot) as worker:
                # A child that the handler forked may hold the socket open after the worker dies.
                worker.exit_code.add_done_callback(lambda _: _stop_reading(ours))
                report = await _await_report(reader, load_limit)
                if report:
                    self._recorder, self.pid = worker.recorder, worker.pid
                    on_ready(report)
                    watch = asyncio.ensure_future(self._watch(worker, report, ours))
                    try:
                        while received := await receive(reader):
                            on_update(received[0])
                            self._take(*received)
                    finally:
                        watch.cancel()
                self._writer.close()
                await asyncio.wait([worker.exit_code], timeout=_EXIT_WAIT_SECONDS)
                ending = exit_reason_of(
                    worker.exit_code.result() if worker.exit_code.done() else None
                )
                if not report:
                    raise SetupError(f"The worker {ending.story} while it loaded the model.")
                last_call, stacks = worker.recorder.last_call(), worker.recorder.stacks()
                self._add_time_inside(self._pieces)
                ending = STALL if self._has_stalled else ending
                return WorkerExit(self.slot, ending, last_call, stacks, self._pieces)
        finally:
            self._writer.transport.abort()

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    @property
    def items_in_handler(self) -> int:
        return len(self._recorder.last_call().items) if self._recorder else 0

    def send(self, message: object) -> None:
        """All of one turn of the event loop go together, and so can share a chunk."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if self.is_open:
            self._was_sent_something = True
            self._writer.write(frame(messages))

    def give(self, piece: Shard) -> None:
        ticket = next(self._next_ticket)
        self.send(Run(ticket, piece.job()))
        self._pieces[ticket], self._tickets[piece] = piece, ticket
        self._count(piece, 1)

    def withdraw(self, piece: Shard) -> None:
        """Drop the piece's remaining work, if this worker holds it."""
        if piece in self._tickets:
            self._add_time_inside([self._tickets[piece]])
            self.send(Cancel(self._tickets[piece]))
            self._forget(piece)

    def _add_time_inside(self, tickets: Iterable[int]) -> None:
        """A call that has not ended is in no report, and would pass for time in the queue."""
        if not self._recorder or not self.still_seconds:
            return
        inside = {ticket for ticket, _ in self._recorder.last_call().items}
        for ticket in inside.intersection(tickets):
            stats = self._pieces[ticket].order.stats
            stats.started = stats.started or time.monotonic() - self.still_seconds
            stats.model_seconds += self.still_seconds

    def _take(self, update: Update, size: int) -> None:
        for reply in update.replies:
            self.has_answered = self.has_answered or bool(reply.answers)
            if piece := self._pieces.get(reply.ticket):
                piece.order.answer_bytes += size // len(update.replies)
                piece.order.take(piece, reply)
                if reply.done:
                    self._forget(piece)

    def _forget(self, piece: Shard) -> None:
        del self._pieces[self._tickets.pop(piece)]
        self._count(piece, -1)

    def _count(self, piece: Shard, sign: int) -> None:
        self.items_held += sign * len(piece.positions)
        self.suspects_held += sign * (piece.suspected_at is not None)

    async def _watch(self, worker: Running, report: ModelInfo, connection: socket.socket) -> None:
        """For a worker that is frozen, or stuck where its own timer is not set or not heard."""
        if not worker.pid:
            return
        limit = report.settings.chunk_timeout + _STALL_SLACK_SECONDS
        pulse, still_since = -1, time.monotonic()
        while self.still_seconds < limit:
            await asyncio.sleep(0.25)
            has_work = self._pieces or self._was_sent_something or worker.recorder.last_call().items
            if pulse != worker.recorder.pulse() or not has_work:
                pulse, still_since = worker.recorder.pulse(), time.monotonic()
                self._was_sent_something = False
                self.still_seconds = 0.0
            else:
                self.still_seconds = time.monotonic() - still_since
        self._has_stalled = True
        with suppress(ProcessLookupError):
            os.kill(worker.pid, STALL_SIGNAL)
            os.kill(worker.pid, signal.SIGCONT)
        await asyncio.sleep(_EXIT_WAIT_SECONDS)
        _stop_reading(connection)


async def _await_report(reader: asyncio.StreamReader, limit: float | None) -> ModelInfo | None:
    try:
        received = await asyncio.wait_for(receive(reader), limit)
    except asyncio.TimeoutError:
        raise SetupError(
            f"The load had not ended after {limit:.0f} s. The log shows where."
        ) from None
    if received and isinstance(received[0], SetupError):
        raise received[0]
    return received[0] if received else None


def _stop_reading(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)
