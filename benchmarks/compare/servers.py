"""Start, pause and call each server that is measured. All of them listen on loopback."""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import sys
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable

import aiohttp
import psutil

from benchmarks.compare import bare_loop
from benchmarks.compare.checking import WrongAnswer
from benchmarks.compare.workloads import Ask, Figures
from benchmarks.measuring import REPO
from benchmarks.peers.peer_model import TIMEOUT_S, WAIT_MS, Setup
from support.servers import running, serve, stock_torchserve
from surehand.cli.ports import free_ports


class ProcessTree:
    def __init__(self, pid: int) -> None:
        root = psutil.Process(pid)
        self._members = [root, *root.children(recursive=True)]

    def pause(self) -> None:
        """Suspend the processes, because an idle server that polls slows the measured one."""
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                member.suspend()

    def resume(self) -> None:
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                member.resume()

    def cpu_seconds(self) -> float:
        return sum(sum(member.cpu_times()[:2]) for member in self._members)

    def resident_mb(self) -> float:
        """The total RSS, which is cheap enough to sample during a request."""
        return sum(member.memory_info().rss for member in self._members) / 1e6

    def proportional_mb(self) -> float:
        """The PSS that these processes would have if no other server were running.

        The kernel divides a mapped file, such as libtorch or the weights, among all the servers
        that are up. Here each file counts once, at the most that any member holds of it.
        """
        own, files = 0, defaultdict(int)
        for member in self._members:
            with suppress(psutil.NoSuchProcess):
                for mapped in member.memory_maps():
                    if mapped.path.startswith("/"):
                        own += mapped.anonymous
                        files[mapped.path] = max(files[mapped.path], mapped.rss - mapped.anonymous)
                    else:
                        own += mapped.pss
        return (own + sum(files.values())) / 1e6


Workload = Callable[[Ask], Awaitable[Figures]]
Exchanges = list[tuple[list[str], list[Any]]]


class HttpServer:
    """A running server. It is paused except during `run`, which also returns its answers."""

    def __init__(self, url: str, pid: int) -> None:
        self._url = url
        self.tree = ProcessTree(pid)

    def run(self, workload: Workload) -> tuple[Figures, Exchanges]:
        self.tree.resume()
        try:
            figures, replies = asyncio.run(self._run(workload))
        finally:
            self.tree.pause()
        # Decode after the clock has stopped, because the client shares the server's cores.
        return figures, [(texts, json.loads(reply)["predictions"]) for texts, reply in replies]

    async def _run(self, workload: Workload) -> tuple[Figures, list[tuple[list[str], bytes]]]:
        replies = []

        async def ask(texts: list[str]) -> None:
            async with session.post(self._url, json={"instances": texts}) as response:
                reply = await response.read()
            if response.status != 200:
                raise WrongAnswer(f"{self._url} answered {response.status}: {reply[:200]!r}")
            replies.append((texts, reply))

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=900)) as session:
            return await workload(ask), replies


class BareLoop:
    """Calls `bare_loop` in its own process, whose threads and memory are set up like a worker's."""

    def __init__(self, process: Executor) -> None:
        self._process = process

    def run(self, workload: Workload) -> tuple[Figures, Exchanges]:
        exchanges = []

        async def ask(texts: list[str]) -> None:
            answers = await asyncio.wrap_future(self._process.submit(bare_loop.answer, texts))
            exchanges.append((texts, answers))

        return asyncio.run(workload(ask)), exchanges


PEER_CODE = REPO / "benchmarks/peers"
QUIET_TORCHSERVE = f"vmargs=-Dlog4j.configurationFile={(PEER_CODE / 'log4j2.xml').as_uri()}"
_V1 = "/v1/models/model:predict"
_TORCHSERVE = "/predictions/model"
_ROUTES = {"kserve": _V1, "litserve": "/predict", "mosec": "/inference"}


@contextmanager
def when_ready(server: Any, route: str) -> Iterator[HttpServer]:
    """Wait until `server` answers on `route`."""
    probe = {"instances": ["ready"]}
    server.wait_for(lambda: server.post(route, json=probe).is_success, "a first answer")
    ready = HttpServer(server.url + route, server.process.pid)
    try:
        yield ready
    finally:
        ready.tree.resume()  # A paused process cannot shut down.


@contextmanager
def python_peer(name: str, setup: Setup) -> Iterator[HttpServer]:
    [port] = free_ports(1)
    command = [sys.executable, PEER_CODE / f"on_{name}.py", port]
    with (
        tempfile.TemporaryDirectory() as folder,
        running(command, folder, {**setup.as_environment(), "TMPDIR": folder}) as server,
    ):
        server.url = f"http://127.0.0.1:{port}"
        with when_ready(server, _ROUTES[name]) as ready:
            yield ready


@contextmanager
def torchserve_peer(store: Path, setup: Setup) -> Iterator[HttpServer]:
    properties = f"""
load_models=all
max_response_size=100000000
{QUIET_TORCHSERVE}
models={{"model": {{"1.0": {{"marName": "model.mar", "minWorkers": 1, "maxWorkers": 1, \
"batchSize": {setup.requests_together}, "maxBatchDelay": {WAIT_MS}, \
"responseTimeout": {TIMEOUT_S}}}}}}}
"""
    with (
        stock_torchserve(store, "model", properties, env=setup.as_environment()) as server,
        when_ready(server, _TORCHSERVE) as ready,
    ):
        yield ready


@contextmanager
def surehand(archive: Path, host: str, device: str) -> Iterator[HttpServer]:
    with (
        serve(archive, "--set", f"device={device}", host=host) as server,
        when_ready(server, _V1) as ready,
    ):
        if "Falling back" in server.log:
            raise RuntimeError(
                f"This row would not run in the precision that it names:\n{server.log}"
            )
        yield ready


@contextmanager
def bare(archive: Path, device: str) -> Iterator[BareLoop]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        process.submit(bare_loop.load, archive, device, Path(folder)).result()
        yield BareLoop(process)
