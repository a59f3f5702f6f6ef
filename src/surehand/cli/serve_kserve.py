"""`surehand serve` on the built-in server."""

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
    announcer = Announcer([source.key for source in sources], "the built-in server")
    for source in sources:
        registry.add(source)
    try:
        del sys.argv[1:]  # Importing kserve parses the command line as its own.
        # The import is slow, so it runs on a thread while the workers start and load.
        await asyncio.to_thread(importlib.import_module, "surehand.server.app")
        from surehand.server.app import front_end

        http = address_of(listener)
        async with front_end(
            registry, listener, str(Address(http.host, grpc_port)), key
        ) as grpc_port:
            announcer.addresses = (http, Address(http.host, grpc_port))
            announcer.authorization = f"Bearer ${VARIABLE}" if key else ""
            tasks = [stopping.wait(), _run(registry, announcer, watch)]
            done, pending = await asyncio.wait(
                map(asyncio.ensure_future, tasks), return_when=asyncio.FIRST_COMPLETED
            )
            for task in pending:
                task.cancel()
            for task in done:
                task.result()
    finally:
        await registry.stop()


async def _run(registry: ModelRegistry, announcer: Announcer, watch: Watch | None) -> None:
    """This never returns. It raises once no model is left that could load."""
    tasks = [_announce(name, registry, announcer) for name in registry.models]
    await asyncio.gather(
        *tasks, _tick(announcer), reap_orphans_for_ever(), *([watch(registry)] if watch else [])
    )


async def _announce(name: str, registry: ModelRegistry, announcer: Announcer) -> None:
    model = registry.models[name]
    try:
        info = await model.pool.loaded()
    except SetupError as error:
        if registry.models[name] is not model:  # A newer version loaded first.
            return await _announce(name, registry, announcer)
        return announcer.failed(name, error)
    if classic := model.source.classic:
        return announcer.loaded_classic(name, info.workers, info.device, classic.handler)
    return announcer.loaded(name, info.workers, info.summary())


async def _tick(announcer: Announcer) -> None:
    while True:
        await asyncio.sleep(1)
        announcer.tick()


def _on_signal(stopping: asyncio.Event, registry: ModelRegistry) -> None:
    if stopping.is_set():
        registry.abort_requests()
    else:
        say(STOPPING)
    stopping.set()
