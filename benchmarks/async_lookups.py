"""Items a second for 64 callers, when each item needs a lookup that takes 100 ms.

Each caller waits for its answer, so no server can pass 640.
"""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

from benchmarks.compare import workloads
from benchmarks.compare.servers import PEER_CODE, HttpServer, when_ready
from benchmarks.measuring import REPO, cell, cpu_name, in_turn, read_texts
from support.servers import running, serve
from surehand.cli.ports import free_ports

PEER = "Stock KServe, async"
HANDLERS = {
    "The built-in server, async": "Awaited",
    "The built-in server, `asyncio.to_thread`": "OnThreads",
    "The built-in server, blocking": "Blocking",
}


def start(stack: ExitStack) -> dict[str, HttpServer]:
    [port] = free_ports(1)
    command = [sys.executable, PEER_CODE / "lookups_on_kserve.py", port]
    processes = {PEER: stack.enter_context(running(command))}
    processes[PEER].url = f"http://127.0.0.1:{port}"
    for name, handler in HANDLERS.items():
        source = f"{REPO}/benchmarks/lookup_handlers.py:{handler}"
        processes[name] = stack.enter_context(serve(source, "--name", "model"))
    return {
        name: stack.enter_context(when_ready(process, "/v1/models/model:predict"))
        for name, process in processes.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    workload = partial(workloads.crowd, texts=read_texts(None), seconds=options.seconds)
    rates: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        servers = start(stack)
        for number in range(options.rounds):
            for name in in_turn(list(servers), number):
                figures, exchanges = servers[name].run(workload)
                assert all(texts == answers for texts, answers in exchanges), name
                rates[name].append(figures["crowd"])
    print(f"{cpu_name()}; {options.rounds} rounds of {options.seconds:g} s\n")
    print("| Server | Items a second | Against stock KServe |\n|---|---|---|")
    for name, values in rates.items():
        ratios = [own / peer for own, peer in zip(values, rates[PEER])]
        print(f"| {name} | {cell(values, 0)} | {cell(ratios, 2)} |")


if __name__ == "__main__":
    main()
