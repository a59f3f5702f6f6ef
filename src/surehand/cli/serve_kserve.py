"""`surehand serve` on KServe."""

from __future__ import annotations

import asyncio
import importlib
import socket
import sys
from collections.abc import Awaitable, Sequence
from typing import Callable

from surehand.cli.announcer import Announcer
from surehand.cli.console import STOPPING, say, stop_signals
from surehand.cli.ports import Address, address_of
from surehand.core.errors import SetupError
from surehand.repository.sources import Source
from surehand.server.auth import VARIABLE, ApiKey
from surehand.server.registry import Fleet
from surehand.workers.launch import reap_orphans_for_ever

Watch = Callable[[Fleet], Awaitable[None]]


async def serve(
    sources: Sequence[Source],
    listener: socket.socket,
    grpc_port: int,
    key: ApiKey | None,
    watch: Watch | None,
) -> None:
    stopping, fleet = asyncio.Event(), Fleet()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, _on_signal, stopping, fleet)
    announcer = Announcer([source.key for source in sources], "KServe")
    for source in sources:
        fleet.add(source)
    try:
        del sys.argv[1:]  # Importing kserve parses the command line as its own.
        # On a thread, so that the workers start and load meanwhile.
        await asyncio.to_thread(importlib.import_module, "surehand.server.app")
        from surehand.server.app import front

        http = address_of(listener)
        async with front(fleet, listener, str(Address(http.host, grpc_port)), key) as grpc_port:
            announcer.addresses = (http, Address(http.host, grpc_port))
            announcer.authorization = f"Bearer ${VARIABLE}" if key else ""
            chores = [stopping.wait(), _run(fleet, announcer, watch)]
            done, pending = await asyncio.wait(
                map(asyncio.ensure_future, chores), return_when=asyncio.FIRST_COMPLETED
            )
            for task in pending:
                task.cancel()
            for task in done:
                task.result()
    finally:
        await fleet.stop()


async def _run(fleet: Fleet, announcer: Announcer, watch: Watch | None) -> None:
    """Ends only by raising the error that leaves nothing to serve."""
    chores = [_announce(name, fleet, announcer) for name in fleet.pools]
    await asyncio.gather(
        *chores, _tick(announcer), reap_orphans_for_ever(), *([watch(fleet)] if watch else [])
    )


async def _announce(name: str, fleet: Fleet, announcer: Announcer) -> None:
    pool = fleet.pools[name]
    try:
        report = await pool.loaded()
    except SetupError as error:
        if fleet.pools[name] is not pool:  # A newer version loaded first.
            return await _announce(name, fleet, announcer)
        return announcer.failed(name, error)
    if classic := fleet.source(pool).classic:
        return announcer.loaded_classic(name, report.workers, report.device, classic.handler)
    return announcer.loaded(name, report.workers, report.summary())


async def _tick(announcer: Announcer) -> None:
    while True:
        await asyncio.sleep(1)
        announcer.tick()


def _on_signal(stopping: asyncio.Event, fleet: Fleet) -> None:
    if stopping.is_set():
        fleet.abandon()
    else:
        say(STOPPING)
    stopping.set()
