"""Start, pause and call each server that is measured. All of them listen on loopback."""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Awaitable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Callable

import aiohttp
import psutil

from benchmarks.compare import bare_loop
from benchmarks.compare.checking import WrongAnswer
from benchmarks.compare.protocols import INFINITY, V1, Protocol
from benchmarks.compare.workloads import Ask, Figures
from benchmarks.measuring import REPO
from benchmarks.peers.peer_model import TIMEOUT_S, WAIT_MS, Setup
from support.servers import Server, running, serve, stock_torchserve
from surehand.cli.ports import free_ports


class CannotRun(Exception):
    """A server did not start, or stopped answering."""


def last_error(log: str) -> str:
    """The last line that names an exception, or else the last line."""
    lines = re.findall(r"\w+(?:Error|Exception)\b: .*", log) or log.strip().splitlines()
    return lines[-1].strip()[:300] if lines else "it printed nothing"


def python_of(environment: str) -> Path:
    python = REPO / f".venv-{environment}/bin/python"
    if not python.exists():
        sys.exit(f"{python} is missing. `make bench-compare` builds it.")
    return python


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

    def __init__(self, url: str, pid: int, protocol: Protocol) -> None:
        self._url = url
        self._protocol = protocol
        self.tree = ProcessTree(pid)

    def run(self, workload: Workload) -> tuple[Figures, Exchanges]:
        self.tree.resume()
        try:
            figures, replies = asyncio.run(self._run(workload))
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise CannotRun(f"it stopped answering ({error!r})") from error
        finally:
            self.tree.pause()
        # Decode after the clock has stopped, because the client shares the server's cores.
        read = self._protocol.answers
        return figures, [(texts, read(json.loads(reply))) for texts, reply in replies]

    async def _run(self, workload: Workload) -> tuple[Figures, list[tuple[list[str], bytes]]]:
        replies = []

        async def ask(texts: list[str]) -> None:
            async with session.post(self._url, json=self._protocol.body(texts)) as response:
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
def when_ready(server: Server, route: str, protocol: Protocol = V1) -> Iterator[HttpServer]:
    """Wait until `server` answers on `route`."""

    def answers() -> bool:
        response = server.post(route, json=protocol.body([protocol.probe]))
        if response.status_code in (400, 422, 500):  # Waiting would not help.
            raise CannotRun(f"it answered {response.status_code}: {response.text[:300]}")
        return response.is_success

    try:
        server.wait_for(answers, "a first answer")
    except AssertionError as error:
        raise CannotRun(f"it did not start: {last_error(server.log)}") from error
    ready = HttpServer(server.url + route, server.process.pid, protocol)
    try:
        yield ready
    finally:
        ready.tree.resume()  # A paused process cannot shut down.


def python_peer(
    name: str, setup: Setup, protocol: Protocol, python: Path | str = sys.executable
) -> AbstractContextManager[HttpServer]:
    command = [python, PEER_CODE / f"on_{name}.py"]
    return _on_a_free_port(command, setup, _ROUTES[name], protocol)


def infinity(setup: Setup, python: Path) -> AbstractContextManager[HttpServer]:
    # It runs in the model's folder, because its optimum engine finds no graph by any other path.
    command = [python.with_name("infinity_emb"), "v2", "--model-id", "."]
    command += ["--served-model-name", "model", "--device", "cpu", "--batch-size", setup.batch_size]
    command += ["--no-model-warmup", "--log-level", "warning"]
    if setup.runtime == "onnx":
        # The graph is optimised already. Without the flag, this engine takes the first token.
        command += ["--engine", "optimum", "--onnx-disable-optimize", "--pooling-method", "mean"]
    else:
        command += ["--engine", "torch", "--dtype", setup.precision]
    command += ["--host", "127.0.0.1", "--port"]
    return _on_a_free_port(command, setup, *INFINITY[setup.task], cwd=setup.folder)


@contextmanager
def _on_a_free_port(
    command: list[Any], setup: Setup, route: str, protocol: Protocol, cwd: str | None = None
) -> Iterator[HttpServer]:
    """The port is added as the command's last argument."""
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        env = {"TMPDIR": folder, "INFINITY_HOME": folder, "HF_HUB_OFFLINE": "1"}
        with running([*command, port], cwd or folder, {**env, **setup.as_environment()}) as server:
            server.url = f"http://127.0.0.1:{port}"
            with when_ready(server, route, protocol) as ready:
                yield ready


@contextmanager
def torchserve_peer(store: Path, setup: Setup, protocol: Protocol) -> Iterator[HttpServer]:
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
        when_ready(server, _TORCHSERVE, protocol) as ready,
    ):
        yield ready


@contextmanager
def surehand(archive: Path, host: str, device: str, protocol: Protocol) -> Iterator[HttpServer]:
    with (
        serve(archive, "--set", f"device={device}", host=host) as server,
        when_ready(server, _V1, protocol) as ready,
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
