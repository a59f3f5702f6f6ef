"""The two ways to start a worker: in a process of its own, or on a thread of this one."""

from __future__ import annotations

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from surehand.core.devices.processes import (
    adopt_orphans,
    kill_group,
    reap_group,
    reap_orphans,
    tethered,
)
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.once import Once
from surehand.core.logs import logger
from surehand.workers.loop import work
from surehand.workers.recorder import Recorder


class Running(NamedTuple):
    exit_code: asyncio.Future[int]
    recorder: Recorder
    pid: int | None
    """None for a thread, which cannot be ended."""


Launch = Callable[[socket.socket, int], AbstractAsyncContextManager[Running]]
"""Takes the worker's end of a socket pair, and its slot. Leaving the context ends the worker."""

# The filter keeps files in the current folder from shadowing installed packages.
_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from surehand.workers.loop import main; main()"
)
_DYING_SECONDS = 30
_workers: set[int] = set()


def in_processes(spec: ModelSpec, folder: Path, unpack: Callable[[], None]) -> Launch:
    """Fresh interpreters: nothing is forked, and unlike a thread they can be stopped."""
    adopt_orphans()
    unpacking: Once[None] = Once()
    is_unpacked = False

    @asynccontextmanager
    async def launch(connection: socket.socket, slot: int) -> AsyncIterator[Running]:
        nonlocal is_unpacked
        with ExitStack() as ours:
            with connection, tempfile.TemporaryFile() as orders, ExitStack() as theirs:
                if not is_unpacked:  # A restart must not wait for a thread that requests keep busy.
                    await asyncio.to_thread(unpacking.run, unpack)
                    is_unpacked = True
                pickle.dump((spec, slot, folder), orders)
                orders.seek(0)
                recorder = Recorder(ours.enter_context(tempfile.TemporaryFile()).fileno())
                tether, our_end = os.pipe()
                theirs.callback(os.close, tether)
                ours.callback(os.close, our_end)
                fds = [connection.fileno(), recorder.fd, orders.fileno()]
                # Not the event loop's way, which in uvloop is a full fork under gRPC's threads.
                process = subprocess.Popen(
                    tethered([sys.executable, "-u", "-c", _BOOT, *map(str, fds)]),
                    stdin=tether,
                    pass_fds=fds,
                    # Its own group: Ctrl-C must not reach it, and its children must end with it.
                    start_new_session=True,
                )
            _workers.add(process.pid)
            ours.callback(_workers.discard, process.pid)
            exit_code = _exit_code_of(process)
            try:
                yield Running(exit_code, recorder, process.pid)
            finally:
                await _end_group(process.pid, exit_code)

    return launch


def _exit_code_of(process: subprocess.Popen[bytes]) -> asyncio.Future[int]:
    waiter = ThreadPoolExecutor(1, "waiter")  # Its own, since it waits for a worker's whole life.
    code = asyncio.wrap_future(waiter.submit(process.wait))
    waiter.shutdown(wait=False)
    return code


async def _end_group(leader: int, exit_code: asyncio.Future[int]) -> None:
    kill_group(leader)
    give_up_at = time.monotonic() + _DYING_SECONDS
    while not (exit_code.done() and reap_group(leader)):
        if time.monotonic() > give_up_at:
            logger.error("Process group %d is stuck in the kernel, most often in a driver.", leader)
            return
        await asyncio.sleep(0.01)


async def reap_orphans_for_ever() -> None:
    while True:
        await asyncio.sleep(1)
        reap_orphans(_workers)


def on_thread(loader: Loader) -> Launch:
    @asynccontextmanager
    async def launch(connection: socket.socket, slot: int) -> AsyncIterator[Running]:
        recorder = Recorder()
        arguments = (connection, loader, recorder, False)
        threading.Thread(target=work, args=arguments, name="surehand", daemon=True).start()
        yield Running(asyncio.get_running_loop().create_future(), recorder, None)

    return launch
