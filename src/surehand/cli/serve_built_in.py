"""`surehand serve` on the built-in server."""

from __future__ import annotations

import asyncio
import importlib
import socket
import sys
from collections.abc import Awaitable, Sequence
from typing import Callable

from surehand.cli.console import STOPPING, echo, stop_signals
from surehand.cli.ports import Address, address_of
from surehand.cli.progress import StartupProgress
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
    progress = StartupProgress([source.key for source in sources], "the built-in server")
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
            progress.addresses = (http, Address(http.host, grpc_port))
            progress.authorization = f"Bearer ${VARIABLE}" if key else ""
            tasks = [stopping.wait(), _run(registry, progress, watch)]
            done, pending = await asyncio.wait(
                map(asyncio.ensure_future, tasks), return_when=asyncio.FIRST_COMPLETED
            )
            for task in pending:
                task.cancel()
            for task in done:
                task.result()
    finally:
        await registry.stop()


async def _run(registry: ModelRegistry, progress: StartupProgress, watch: Watch | None) -> None:
    """This never returns. It raises once no model is left that could load."""
    tasks = [_announce(name, registry, progress) for name in registry.models]
    await asyncio.gather(
        *tasks, _tick(progress), reap_orphans_for_ever(), *([watch(registry)] if watch else [])
    )


async def _announce(name: str, registry: ModelRegistry, progress: StartupProgress) -> None:
    model = registry.models[name]
    try:
        info = await model.pool.loaded()
    except SetupError as error:
        if registry.models[name] is not model:  # A newer version loaded first.
            return await _announce(name, registry, progress)
        return progress.failed(name, error)
    if classic := model.source.classic:
        return progress.loaded_classic(name, info.workers, info.device, classic.handler)
    return progress.loaded(name, info.workers, info.summary())


async def _tick(progress: StartupProgress) -> None:
    while True:
        await asyncio.sleep(1)
        progress.tick()


def _on_signal(stopping: asyncio.Event, registry: ModelRegistry) -> None:
    if stopping.is_set():
        registry.abort_requests()
    else:
        echo(STOPPING)
    stopping.set()
