"""`surehand serve` on the built-in server."""

from __future__ import annotations

import asyncio
import importlib
import os
import signal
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
from surehand.server.tls import Certificate
from surehand.workers.launch import reap_orphans_for_ever

Watch = Callable[[ModelRegistry], Awaitable[None]]
_EXIT_SECONDS = 5  # How long cleaning up may take after a second signal.


async def serve(
    sources: Sequence[ModelSource],
    listener: socket.socket,
    grpc_port: int,
    key: ApiKey | None,
    certificate: Certificate | None,
    origins: Sequence[str],
    watch: Watch | None,
) -> None:
    registry = ModelRegistry()
    stop = _StopSignals(registry)
    progress = StartupProgress([source.key for source in sources], "the built-in server")
    for source in sources:
        registry.add(source)
    try:
        del sys.argv[1:]  # Importing kserve parses the command line as its own.
        # The import is slow, so it runs on a thread while the workers start and load.
        await asyncio.to_thread(importlib.import_module, "surehand.server.app")
        from surehand.server.app import front_end

        http = address_of(listener)
        grpc_address = str(Address(http.host, grpc_port))
        async with front_end(
            registry, listener, grpc_address, key, certificate, origins, stop.aborted
        ) as grpc_port:
            progress.addresses = (http, Address(http.host, grpc_port))
            progress.scheme = "https" if certificate else "http"
            progress.authorization = f"Bearer ${VARIABLE}" if key else ""
            url = f"{progress.scheme}://{progress.addresses[0].for_clients()}"
            progress.advice = f"To try it in a browser, open {url}/docs.\n"
            tasks = [stop.requested.wait(), _run(registry, progress, watch)]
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


class _StopSignals:
    """The first signal lets the open requests finish, and the second aborts them."""

    def __init__(self, registry: ModelRegistry) -> None:
        self.requested, self.aborted = asyncio.Event(), asyncio.Event()
        self._registry = registry
        self._loop = asyncio.get_running_loop()
        self._count = 0
        for number in stop_signals():
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        """Unlike the loop's own signal handlers, this runs even while a full pipe blocks it."""
        self._count += 1
        if self._count == 2:
            signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
            signal.alarm(_EXIT_SECONDS)
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._request if self._count == 1 else self._abort)

    def _request(self) -> None:
        self.requested.set()
        echo(STOPPING)

    def _abort(self) -> None:
        self.aborted.set()
        self._registry.abort_requests()
