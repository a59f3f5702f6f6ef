"""What is measured: a server over HTTP, or the bare loop. Both keep their answers for checking."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable
from concurrent.futures import Executor
from typing import Any, Callable

import aiohttp

from benchmarks.compare import bare_loop
from benchmarks.compare.checking import WrongAnswer
from benchmarks.compare.processes import ProcessTree
from benchmarks.compare.workloads import Ask, Figures

Workload = Callable[[Ask], Awaitable[Figures]]
Exchanges = list[tuple[list[str], list[Any]]]


class HttpServer:
    def __init__(self, url: str, pid: int) -> None:
        self._url = url
        self.tree = ProcessTree(pid)

    def run(self, workload: Workload) -> tuple[Figures, Exchanges]:
        self.tree.resume()
        try:
            figures, replies = asyncio.run(self._run(workload))
        finally:
            self.tree.pause()
        # Decoded only now, so that the client takes little from the server's cores.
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
    """In a process of its own, so that its threads and memory are set up as a worker's are."""

    def __init__(self, process: Executor) -> None:
        self._process = process

    def run(self, workload: Workload) -> tuple[Figures, Exchanges]:
        exchanges = []

        async def ask(texts: list[str]) -> None:
            answers = await asyncio.wrap_future(self._process.submit(bare_loop.answer, texts))
            exchanges.append((texts, answers))

        return asyncio.run(workload(ask)), exchanges
