"""Starting a worker: in a process of its own, or on a thread of this one."""

from __future__ import annotations

import asyncio
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from surehand.core.devices.processes import (
    adopt_orphans,
    kill_group,
    kill_on_stdin_close,
    reap_group,
    reap_orphans,
)
from surehand.core.engine.loading import Loader, ModelSpec, Once
from surehand.core.logs import logger
from surehand.workers.ipc import CallRecord, file_in_memory
from surehand.workers.loop import run_worker


class LaunchedWorker(NamedTuple):
    exit_code: asyncio.Future[int]
    record: CallRecord
    pid: int | None
    """None for a thread, which cannot be killed."""


Launcher = Callable[[socket.socket, int], AbstractAsyncContextManager[LaunchedWorker]]
"""Takes the worker's end of a socket pair, and its slot. Leaving the context ends the worker."""

_WORKER_PROGRAM = Path(__file__).with_name("main.py")
_KILL_SECONDS = 30
_worker_pids: set[int] = set()


def in_processes(
    spec: ModelSpec,
    folder: Path,
    unpack: Callable[[], None] = lambda: None,
    pool_size: Callable[[], int | None] = lambda: None,
) -> Launcher:
    """Each worker is a fresh interpreter that runs in `folder`. `unpack` runs before the first.

    A new worker takes its share of the cores by `pool_size`, or else by the `workers` setting.
    """
    adopt_orphans()
    unpacking: Once[None] = Once()
    is_unpacked = False

    @asynccontextmanager
    async def launch(connection: socket.socket, slot: int) -> AsyncIterator[LaunchedWorker]:
        nonlocal is_unpacked
        with ExitStack() as until_exit:
            with connection, file_in_memory() as spec_file, ExitStack() as until_started:
                if not is_unpacked:  # A restart must not wait for a thread that requests keep busy.
                    await asyncio.to_thread(unpacking.run, unpack)
                    is_unpacked = True
                size = pool_size()
                config = spec.config.with_settings({"workers": size}) if size else spec.config
                pickle.dump((replace(spec, config=config), slot, folder), spec_file)
                spec_file.seek(0)
                record = CallRecord(until_exit.enter_context(file_in_memory()).fileno())
                until_exit.callback(record.close)
                # The worker is killed when this pipe closes, even if the front end gets SIGKILL.
                read_end, write_end = os.pipe()
                until_started.callback(os.close, read_end)
                until_exit.callback(os.close, write_end)
                fds = [connection.fileno(), record.fd, spec_file.fileno()]
                # uvloop starts a subprocess with a full fork, unsafe beside gRPC's threads.
                process = subprocess.Popen(
                    kill_on_stdin_close(
                        [sys.executable, "-u", str(_WORKER_PROGRAM), *map(str, fds)]
                    ),
                    stdin=read_end,
                    pass_fds=fds,
                    # In its own group, Ctrl-C does not reach it, and its children end with it.
                    start_new_session=True,
                )
            _worker_pids.add(process.pid)
            until_exit.callback(_worker_pids.discard, process.pid)
            exit_code = wait_on_thread(process.wait)
            try:
                yield LaunchedWorker(exit_code, record, process.pid)
            finally:
                await _kill_and_reap(process.pid, exit_code)

    return launch


def on_thread(loader: Loader) -> Launcher:
    """For a process that belongs to another server. A crash or a hang is not recovered from."""

    @asynccontextmanager
    async def launch(connection: socket.socket, slot: int) -> AsyncIterator[LaunchedWorker]:
        record = CallRecord()
        run = partial(run_worker, connection, loader, record, has_watchdog=False)
        threading.Thread(target=run, name="surehand", daemon=True).start()
        yield LaunchedWorker(asyncio.get_running_loop().create_future(), record, None)

    return launch


def wait_on_thread(wait: Callable[[], int]) -> asyncio.Future[int]:
    """The wait lasts for a worker's whole life, so it must not take one of the loop's threads."""
    executor = ThreadPoolExecutor(1, "waiter")
    exit_code = asyncio.wrap_future(executor.submit(wait))
    executor.shutdown(wait=False)
    return exit_code


async def reap_orphans_for_ever() -> None:
    while True:
        await asyncio.sleep(1)
        reap_orphans(_worker_pids)


async def _kill_and_reap(leader: int, exit_code: asyncio.Future[int]) -> None:
    kill_group(leader)
    give_up_at = time.monotonic() + _KILL_SECONDS
    while not (exit_code.done() and reap_group(leader)):
        if time.monotonic() > give_up_at:
            logger.error("Process group %d is stuck in the kernel, most often in a driver.", leader)
            return
        await asyncio.sleep(0.01)
