"""Starting each contender on loopback. Each function returns once it is ready."""

from __future__ import annotations

import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.compare import bare_loop
from benchmarks.compare.contenders import BareLoop, HttpServer
from benchmarks.measuring import REPO
from benchmarks.peers.peer_model import TIMEOUT_S, WAIT_MS, Setup
from support.servers import running, serve, stock_torchserve
from surehand.cli.ports import free_ports

PEER_CODE = REPO / "benchmarks/peers"
QUIET_TORCHSERVE = f"vmargs=-Dlog4j.configurationFile={(PEER_CODE / 'log4j2.xml').as_uri()}"
_V1 = "/v1/models/model:predict"
_TORCHSERVE = "/predictions/model"
_ROUTES = {"kserve": _V1, "litserve": "/predict", "mosec": "/inference"}


@contextmanager
def as_contender(server: Any, route: str) -> Iterator[HttpServer]:
    probe = {"instances": ["ready"]}
    server.wait_for(lambda: server.post(route, json=probe).is_success, "a first answer")
    contender = HttpServer(server.url + route, server.process.pid)
    try:
        yield contender
    finally:
        contender.tree.resume()  # A paused process cannot shut down.


@contextmanager
def python_peer(name: str, setup: Setup) -> Iterator[HttpServer]:
    [port] = free_ports(1)
    command = [sys.executable, PEER_CODE / f"on_{name}.py", port]
    with (
        tempfile.TemporaryDirectory() as folder,
        running(command, folder, {**setup.as_environment(), "TMPDIR": folder}) as server,
    ):
        server.url = f"http://127.0.0.1:{port}"
        with as_contender(server, _ROUTES[name]) as contender:
            yield contender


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
        as_contender(server, _TORCHSERVE) as contender,
    ):
        yield contender


@contextmanager
def surehand(archive: Path, host: str, device: str) -> Iterator[HttpServer]:
    with (
        serve(archive, "--set", f"device={device}", host=host) as server,
        as_contender(server, _V1) as contender,
    ):
        if "Falling back" in server.log:
            raise RuntimeError(
                f"This row would not run in the arithmetic that it names:\n{server.log}"
            )
        yield contender


@contextmanager
def bare(archive: Path, device: str) -> Iterator[BareLoop]:
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        process.submit(bare_loop.load, archive, device, Path(folder)).result()
        yield BareLoop(process)
