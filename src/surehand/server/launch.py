"""The two ways to start a worker: in a process of its own, or on a thread of this one."""

from __future__ import annotations

import asyncio
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path

from surehand.engine.loading import Loader, ModelSpec
from surehand.server.worker import work

Launch = Callable[[socket.socket, int], AbstractAsyncContextManager["asyncio.Future[int]"]]
"""Takes the worker's end of a socket pair and its slot, and gives a future of its exit code."""

# The filter keeps files in the current folder from shadowing installed packages.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from surehand.server.worker import main; main()"
)


def in_processes(spec: ModelSpec, folder: Path) -> Launch:
    """Fresh interpreters: nothing is forked, and unlike a thread they can be stopped."""

    @asynccontextmanager
    async def launch(connection: socket.socket, slot: int) -> AsyncIterator[asyncio.Future[int]]:
        with connection:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-u", "-c", _BOOT, str(connection.fileno())),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[connection.fileno()],
                # Its own group: Ctrl-C must not reach it, and its children must end with it.
                start_new_session=True,
            )
        assert process.stdin
        process.stdin.write(pickle.dumps((spec, slot, folder)))
        process.stdin.close()
        exited = asyncio.ensure_future(process.wait())
        try:
            yield exited
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await exited

    return launch


def on_thread(loader: Loader) -> Launch:
    @asynccontextmanager
    async def launch(connection: socket.socket, slot: int) -> AsyncIterator[asyncio.Future[int]]:
        arguments = (connection, loader, False)
        threading.Thread(target=work, args=arguments, name="surehand", daemon=True).start()
        yield asyncio.get_running_loop().create_future()

    return launch
