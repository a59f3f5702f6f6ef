"""`surehand serve` on the built-in server."""

from __future__ import annotations

import asyncio
import importlib
import os
import signal
import socket
import sys
from collections.abc import Coroutine, Mapping
from functools import partial

from surehand.cli.console import STOPPING, echo, stop_signals
from surehand.cli.ports import Address, address_of
from surehand.cli.progress import StartupProgress
from surehand.core.errors import SetupError, counted
from surehand.repository import watcher
from surehand.repository.model_repository import ModelRepository
from surehand.repository.multi_model import is_multi_model
from surehand.repository.scanner import ModelVersion
from surehand.repository.sources import ModelSource
from surehand.server.auth import VARIABLE
from surehand.server.management.api import ModelApi
from surehand.server.management.multi_model import MultiModelApi
from surehand.server.options import ServerOptions
from surehand.server.registry import Check, ModelRegistry, ServedModel
from surehand.server.reloading import reload_and_log
from surehand.server.wrapper_routes import behind_wrapper
from surehand.workers.launch import reap_orphans_for_ever

_EXIT_SECONDS = 5  # How long cleaning up may take after a second signal.


async def serve(
    repository: ModelRepository,
    opened: Mapping[ModelVersion, ModelSource],
    options: ServerOptions,
    check: Check | None,
) -> None:
    registry = ModelRegistry(options.max_loaded_models, check)
    api = ModelApi(registry, repository) if options.enables_model_api else None
    api = MultiModelApi(registry, repository) if is_multi_model() else api
    stop = _StopSignals(registry)
    models = [registry.add_at_start(source) for source in opened.values()]
    loading = [model for model in models if model.pool.is_loaded]
    progress = StartupProgress([model.key for model in loading], "the built-in server")
    progress.may_serve_none = bool(api) or len(loading) < len(registry.names)
    try:
        del sys.argv[1:]  # Importing kserve parses the command line as its own.
        # These imports are slow, so they run on a thread while the workers start and load.
        await asyncio.to_thread(importlib.import_module, "surehand.server.app")
        if any(map(behind_wrapper, models)):
            await asyncio.to_thread(importlib.import_module, "surehand.server.wrapper_dialect")
        from surehand.server.app import front_end

        http = address_of(options.listener)
        ports = (options.grpc_port, options.grpc_management_port)
        grpc_addresses = [str(Address(http.host, port)) for port in ports if port is not None]
        async with front_end(registry, api, options, grpc_addresses, stop.aborted) as grpc_ports:
            progress.addresses = (http, Address(http.host, grpc_ports[0]))
            progress.scheme = "https" if options.certificate else "http"
            progress.authorization = f"Bearer ${VARIABLE}" if options.key else ""
            progress.advice = _advice(options, progress.scheme, len(models) - len(loading))
            for port in grpc_ports[1:]:
                progress.advice += f"The gRPC management API is at {Address(http.host, port)}.\n"
            if not loading:
                progress.serving_none()
            work = [
                *(_announce(model, registry, progress) for model in loading),
                _tick(progress),
                reap_orphans_for_ever(),
                registry.unloader.unload_idle_for_ever(),
            ]
            if options.watches:
                on_change = partial(reload_and_log, registry, repository)
                work.append(watcher.watch(repository, opened, on_change))
            tasks = [stop.requested.wait(), _run(work)]
            done, pending = await asyncio.wait(
                map(asyncio.ensure_future, tasks), return_when=asyncio.FIRST_COMPLETED
            )
            for task in pending:
                task.cancel()
            for task in done:
                task.result()
    finally:
        await registry.stop()


async def _run(work: list[Coroutine[None, None, None]]) -> None:
    """This never returns. It raises once no model is left that could load."""
    await asyncio.gather(*work)


def _advice(options: ServerOptions, scheme: str, on_demand: int) -> str:
    def url(listener: socket.socket) -> str:
        return f"{scheme}://{address_of(listener).for_clients()}"

    lines = [f"To try it in a browser, open {url(options.listener)}/docs."]
    if on_demand:
        lines.insert(0, f"{counted(on_demand, 'more version')} will load on demand.")
    if options.management or options.enables_model_api:
        lines.append(
            f"The management API is at {url(options.management or options.listener)}/models."
        )
    if options.metrics:
        lines.append(f"Metrics are at {url(options.metrics)}/metrics.")
    return "".join(f"{line}\n" for line in lines)


async def _announce(model: ServedModel, registry: ModelRegistry, progress: StartupProgress) -> None:
    name = model.source.key
    while True:
        try:
            info = await model.pool.loaded()
            break
        except SetupError as error:
            successor = registry.models.get(name, model)
            if successor is model:
                return progress.failed(name, error)
            model = successor  # A newer version loaded first.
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
