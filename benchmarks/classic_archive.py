"""One unchanged classic archive, on TorchServe and on the built-in server."""

from __future__ import annotations

import argparse
import json
import math
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare import preparing, workloads
from benchmarks.compare.checking import Checker
from benchmarks.compare.servers import QUIET_TORCHSERVE, HttpServer, Workload, when_ready
from benchmarks.measuring import MODEL, cell, cpu_name, in_turn, read_texts
from benchmarks.peers import peer_model
from benchmarks.peers.peer_model import WAIT_MS, Setup
from support.servers import serve, stock_torchserve
from surehand.repository.hub import download


class Case(NamedTuple):
    title: str
    task: str
    batch_size: int


CASES = {
    "classifier": Case("DistilBERT, batches of 16", "classifier", 16),
    "no-op": Case("No-op, batches of 32", "no-op", 32),
    # Only here does a lone caller on TorchServe wait for no batch to fill.
    "unbatched": Case("No-op, unbatched", "no-op", 1),
}
SERVERS = ("TorchServe", "surehand")
MEASURES = {
    "lone": ("One caller, ms", 2),
    "crowd": (f"{workloads.CALLERS} callers, requests a second", 1),
    "cpu": ("The server's CPU time for each of those, ms", 3),
    "start": ("Start-up, s", 1),
    "ready": ("Memory when ready, MB", 0),
    "after": ("Memory after the rounds, MB", 0),
}
TEXTS = 256
JIT_SECONDS = 6  # Only thousands of requests warm up a JVM, and only the no-op can afford them.

Figures = dict[str, dict[str, list[float]]]
"""By measure, then by server."""


def deploy(setup: Setup, folder: Path) -> None:
    """The store and the config.properties that both servers get."""
    preparing.stock_store(setup.folder, folder / "model-store")
    model = {
        "minWorkers": 1,
        "maxWorkers": 1,
        "batchSize": setup.batch_size,
        "maxBatchDelay": WAIT_MS,
    }
    models = json.dumps({"model": {"1.0": model}})
    (folder / "config.properties").write_text(
        f"load_models=all\nmodels={models}\n{QUIET_TORCHSERVE}\n"
    )


@contextmanager
def started(name: str, setup: Setup, folder: Path) -> Iterator[HttpServer]:
    env = setup.as_environment()
    if name == "surehand":
        process = serve(folder, env=env)
    else:
        properties = (folder / "config.properties").read_text()
        process = stock_torchserve(folder / "model-store", "model", properties, env=env)
    with process as server, when_ready(server, "/predictions/model") as ready:
        yield ready


def measure(setup: Setup, texts: list[str], options: argparse.Namespace, folder: Path) -> Figures:
    distinct = sorted(set(texts), key=len)
    reference = dict(zip(distinct, peer_model.load(setup)(distinct, 16)))
    deploy(setup, folder)
    is_no_op = setup.task == "no-op"
    calls = math.ceil(options.seconds * (160 if is_no_op else 16))
    load = workloads.Load(calls, seconds=options.seconds)
    figures: Figures = defaultdict(lambda: defaultdict(list))
    servers = {}

    def run(name: str, workload: Workload) -> dict[str, float]:
        before = servers[name].tree.cpu_seconds()
        found, exchanges = servers[name].run(workload)
        found["cpu"] = 1000 * (servers[name].tree.cpu_seconds() - before) / len(exchanges)
        Checker(name, reference, is_lossy=False).check(exchanges)
        return found

    def start(name: str, stack: ExitStack) -> None:
        began = time.perf_counter()
        servers[name] = stack.enter_context(started(name, setup, folder))
        figures["start"][name].append(time.perf_counter() - began)
        run(name, partial(workloads.warm_up, texts=texts))
        figures["ready"][name].append(servers[name].tree.proportional_mb())

    for number in range(1, options.starts):
        for name in in_turn(SERVERS, number):
            with ExitStack() as stack:
                start(name, stack)
    with ExitStack() as stack:
        for name in SERVERS:
            start(name, stack)
            run(name, partial(workloads.crowd, texts=texts, seconds=JIT_SECONDS if is_no_op else 0))
        for number in range(options.rounds):
            print(f"{setup.task}: round {number + 1} of {options.rounds}", file=sys.stderr)
            first = number * len(texts) // options.rounds
            turned = texts[first:] + texts[:first]
            for kind in ("lone", "crowd"):
                for name in in_turn(SERVERS, number):
                    found = run(name, workloads.planned(kind, turned, load))
                    figures[kind][name].append(found[kind])
                    if kind == "crowd":
                        figures["cpu"][name].append(found["cpu"])
        for name in SERVERS:
            figures["after"][name].append(servers[name].tree.proportional_mb())
    return figures


def table(case: Case, figures: Figures) -> str:
    lines = [f"| {case.title} | {' | '.join(SERVERS)} | Ratio |", "|---" * 4 + "|"]
    for kind, (title, digits) in MEASURES.items():
        theirs, ours = (figures[kind][name] for name in SERVERS)
        ratios = [our / their for our, their in zip(ours, theirs)]
        cells = cell(theirs, digits), cell(ours, digits), cell(ratios, 2)
        lines.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--texts", type=Path, help="a text on each line, up to any tab")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--rounds", type=int, default=5)
    add("--starts", type=int, default=2, help="how often each server is started")
    add("--seconds", type=float, default=1.5, help="the length of a measurement")
    options = parser.parse_args()
    if min(options.rounds, options.starts, options.seconds) <= 0:
        parser.error("--rounds, --starts and --seconds must be above 0")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended.
    texts = read_texts(options.texts, TEXTS)
    print(
        f"{cpu_name()}; one worker; median and range of {options.rounds} interleaved rounds and "
        f"{options.starts} starts. A ratio is surehand's figure over TorchServe's, round by round."
    )
    for case in map(CASES.get, options.cases):
        weights = "" if case.task == "no-op" else str(download(MODEL))
        setup = Setup(case.task, weights, batch_size=case.batch_size)
        with tempfile.TemporaryDirectory() as folder:
            figures = measure(setup, texts, options, Path(folder))
        print(f"\n{table(case, figures)}", flush=True)


if __name__ == "__main__":
    main()
