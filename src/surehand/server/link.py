"""One worker, as the front sees it."""

from __future__ import annotations

import asyncio
import itertools
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from surehand.engine.job import Job
from surehand.engine.report import Report
from surehand.engine.watchdog import HANG_SIGNAL
from surehand.errors import DeadlineExceeded, NotReady, RequestError, SetupError, WorkerDied
from surehand.server.channel import Cancel, Run, frame, receive
from surehand.server.launch import Launch

_EXIT_WAIT_SECONDS = 2
_STREAM_BUFFER_BYTES = 1 << 20


class Link:
    def __init__(self) -> None:
        self.items_in_flight = 0
        self._tickets = itertools.count()
        self._waiting: dict[int, asyncio.Future[list[Any]]] = {}
        self._writer: asyncio.StreamWriter

    async def live(
        self, launch: Launch, slot: int, on_ready: Callable[[Report], None]
    ) -> RequestError:
        """The worker's whole life. Returns why it ended; a failed load raises `SetupError`."""
        ours, theirs = socket.socketpair()
        reader, self._writer = await asyncio.open_connection(sock=ours, limit=_STREAM_BUFFER_BYTES)
        end: RequestError = NotReady("the server is stopping")
        try:
            async with launch(theirs, slot) as exited:
                # A child that the handler forked may hold the socket open after the worker dies.
                exited.add_done_callback(lambda _: _stop_reading(ours))
                report = await receive(reader)
                if isinstance(report, SetupError):
                    raise report
                if report:
                    on_ready(report)
                    while replies := await receive(reader):
                        for reply in replies:
                            self._settle(*reply)
                await asyncio.wait([exited], timeout=_EXIT_WAIT_SECONDS)
                code = exited.result() if exited.done() else None
                if not report:
                    raise SetupError(f"The worker {_how_it_ended(code)} while it loaded the model.")
                end = _explain(code)
        finally:
            self._writer.close()
            for ticket in list(self._waiting):
                self._settle(ticket, [], type(end)(str(end)))
        return end

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    def submit(self, job: Job) -> asyncio.Future[list[Any]]:
        """Cancelling the future drops the job's remaining work."""
        ticket, size = next(self._tickets), len(job.items)
        self._writer.write(frame(Run(ticket, job)))
        future = self._waiting[ticket] = asyncio.get_running_loop().create_future()
        self.items_in_flight += size

        def forget(_: object) -> None:
            self.items_in_flight -= size
            if self._waiting.pop(ticket, None) and self.is_open:
                self._writer.write(frame(Cancel(ticket)))

        future.add_done_callback(forget)
        return future

    def _settle(self, ticket: int, answers: list[Any], error: RequestError | None) -> None:
        future = self._waiting.pop(ticket, None)
        if not future or future.done():
            return
        if error:
            future.set_exception(error)
        else:
            future.set_result(answers)


def _stop_reading(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


def _explain(code: int | None) -> RequestError:
    if code == -HANG_SIGNAL:
        return DeadlineExceeded(
            "the model ran past chunk_timeout, so its worker was ended. The log shows where it hung"
        )
    return WorkerDied(f"the worker {_how_it_ended(code)}")


def _how_it_ended(code: int | None) -> str:
    if code is None:
        return "stopped answering"
    if code == -signal.SIGKILL:
        return "was killed (most often for want of memory)"
    return (
        f"ended on a signal ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
    )
