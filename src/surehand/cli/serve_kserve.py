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
from surehand.repository.sources import ModelSource
from surehand.server.auth import VARIABLE, ApiKey
from surehand.server.registry import ModelRegistry
from surehand.workers.launch import reap_orphans_for_ever

Watch = Callable[[ModelRegistry], Awaitable[None]]


async def serve(
    sources: Sequence[ModelSource],
    listener: socket.socket,
    grpc_port: int,
    key: ApiKey | None,
    watch: Watch | None,
) -> None:
    stopping, registry = asyncio.Event(), ModelRegistry()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, _on_signal, stopping, registry)
    announcer = Announcer([source.key for source in sources], "KServe")
    for source in sources:
        registry.add(source)
    try:
        del sys.argv[1:]  # Importing kserve parses the command line as its own.
        # On a thread, so that the workers start and load meanwhile.
        await asyncio.to_thread(importlib.import_module, "surehand.server.app")
        from surehand.server.app import front

        http = address_of(listener)
        async with front(registry, listener, str(Address(http.host, grpc_port)), key) as grpc_port:
            announcer.addresses = (http, Address(http.host, grpc_port))
            announcer.authorization = f"Bearer ${VARIABLE}" if key else ""
            chores = [stopping.wait(), _run(registry, announcer, watch)]
            done, pending = await asyncio.wait(
                map(asyncio.ensure_future, chores), return_when=asyncio.FIRST_COMPLETED
            )
            for task in pending:
                task.cancel()
            for task in done:
                task.result()
    finally:
        await registry.stop()


async def _run(registry: ModelRegistry, announcer: Announcer, watch: Watch | None) -> None:
    """Ends only by raising the error that leaves nothing to serve."""
    chores = [_announce(name, registry, announcer) for name in registry.pools]
    await asyncio.gather(
        *chores, _tick(announcer), reap_orphans_for_ever(), *([watch(registry)] if watch else [])
    )


async def _announce(name: str, registry: ModelRegistry, announcer: Announcer) -> None:
    pool = registry.pools[name]
    try:
        report = await pool.loaded()
    except SetupError as error:
        if registry.pools[name] is not pool:  # A newer version loaded first.
            return await _announce(name, registry, announcer)
        return announcer.failed(name, error)
    if classic := registry.source(pool).classic:
        return announcer.loaded_classic(name, report.workers, report.device, classic.handler)
    return announcer.loaded(name, report.workers, report.summary())


async def _tick(announcer: Announcer) -> None:
    while True:
        await asyncio.sleep(1)
        announcer.tick()


def _on_signal(stopping: asyncio.Event, registry: ModelRegistry) -> None:
    if stopping.is_set():
        registry.abandon()
    else:
        say(STOPPING)
    stopping.set()
