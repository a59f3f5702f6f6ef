"""`surehand serve` on KServe."""

from __future__ import annotations

import asyncio
import socket
import sys
from pathlib import Path

from surehand.archive.sources import Source
from surehand.cli.console import Progress, announce, say, stop_signals
from surehand.cli.ports import Address, address_of
from surehand.engine.loading import ModelSpec
from surehand.server.launch import in_processes
from surehand.server.pool import Pool


def serve(source: Source, listener: socket.socket, grpc_port: int, scratch: Path) -> None:
    progress = Progress(source.name, "KServe")
    source.unpack()
    asyncio.run(_serve(source, listener, grpc_port, progress))


async def _serve(
    source: Source, listener: socket.socket, grpc_port: int, progress: Progress
) -> None:
    stopping = asyncio.Event()
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, _on_signal, stopping)
    spec = ModelSpec(source.handler, source.model_dir, source.config)
    launch = in_processes(spec, source.handler.path.parent)
    pool = Pool(source.name, launch, source.config.settings, hold_early=False)
    pool.start()
    stopped = asyncio.ensure_future(stopping.wait())
    loaded = asyncio.ensure_future(pool.loaded())
    try:
        await asyncio.sleep(0.05)  # Lets the workers start, so that they load while kserve imports.
        del sys.argv[1:]  # Importing kserve parses the command line as its own.
        from surehand.server.front import front

        http = address_of(listener)
        async with front(pool, listener, str(Address(http.host, grpc_port))) as grpc_port:
            while not loaded.done() and not stopped.done():
                progress.tick()
                await asyncio.wait(
                    [loaded, stopped], timeout=1, return_when=asyncio.FIRST_COMPLETED
                )
            if not stopped.done():
                report = loaded.result()
                announce(
                    source.name,
                    http,
                    Address(http.host, grpc_port),
                    report.workers,
                    report.summary(),
                )
            await stopped
    finally:
        await pool.stop()


def _on_signal(stopping: asyncio.Event) -> None:
    if stopping.is_set():
        raise KeyboardInterrupt
    say("Stopping once the open requests are answered. Press Ctrl-C again to stop now.")
    stopping.set()
