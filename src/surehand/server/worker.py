"""A worker: loads the model, then runs chunks and takes in new requests between them."""

from __future__ import annotations

import os
import pickle
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from surehand.devices.processes import end_with_parent
from surehand.engine.core import Engine
from surehand.engine.job import Job
from surehand.engine.loading import Loader, log_load_failure
from surehand.engine.report import report_on
from surehand.errors import NotReady, SetupError
from surehand.logs import log_to_stderr
from surehand.server.channel import LENGTH, Done, Run, frame

_READ_BYTES = 1 << 18


def main() -> None:
    """Run as a process. The socket is the one argument, and the model comes on standard input."""
    end_with_parent(os.getppid())
    log_to_stderr()
    connection = socket.socket(fileno=int(sys.argv.pop()))
    connection.set_inheritable(False)
    spec, slot, folder = pickle.load(sys.stdin.buffer)
    os.chdir(folder)
    work(connection, Loader(spec, slot), owns_process=True)


def work(connection: socket.socket, loader: Loader, owns_process: bool) -> None:
    """Returns when the front has gone, or the load has failed."""
    with connection, suppress(ConnectionError):
        try:
            engine = loader.engine()
        except SetupError as error:
            log_load_failure(error)
            connection.sendall(frame(SetupError(str(error))))
            return
        if owns_process:
            engine.watchdog.enable(engine.settings.chunk_timeout)
        connection.sendall(frame(report_on(engine)))
        _serve(connection, engine)


def _serve(connection: socket.socket, engine: Engine) -> None:
    inbox = _Inbox(connection)
    jobs: dict[int, Job] = {}
    tickets: dict[Job, int] = {}
    while True:
        for message in inbox.take(wait=not engine.busy):
            if isinstance(message, Run):
                jobs[message.ticket], tickets[message.job] = message.job, message.ticket
                engine.submit(message.job)
            elif message.ticket in jobs:
                engine.cancel(jobs[message.ticket], NotReady("the caller has gone"))
        replies = [Done(tickets.pop(job), job.answers, job.error) for job in engine.step()]
        for reply in replies:
            del jobs[reply.ticket]
        if replies:
            connection.sendall(frame(replies))


class _Inbox:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()

    def take(self, wait: bool) -> Iterator[Any]:
        """Every message that has arrived. One that has begun to arrive is waited for."""
        while self._buffer or self._fill(wait):
            wait = False
            (length,) = LENGTH.unpack(self._read(LENGTH.size))
            yield pickle.loads(self._read(length))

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
