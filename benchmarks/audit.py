"""What the audit costs steady traffic, and how soon a shift in the inputs trips it.

DistilBERT runs in ONNX int8 on two built-in servers, of which one has `agreement: 99.5`. The shift
is to strings of random words on which the model is undecided.
"""

from __future__ import annotations

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.compare import workloads
from benchmarks.compare.protocols import V1
from benchmarks.compare.servers import HttpServer
from benchmarks.measuring import MODEL, cell, cpu_name, in_turn, read_texts
from support.servers import Server, pack, serve

FLAGS = {"plain": (), "audited": ("--set", "agreement=99.5")}
CALLERS = {"lone": (1, 1), "crowd": (workloads.CALLERS, 1), "bulk": (1, workloads.BULK)}
"""The number of callers, and of texts in each request."""
UNDECIDED_SCORE = 0.56
UNDECIDED_TEXTS = 100


async def steady(
    ask: workloads.Ask, texts: list[str], callers: int, size: int, seconds: float
) -> workloads.Figures:
    """Count texts over the whole time, because a median would hide the rare wait for an audit."""
    # The audit skips a text that it has seen, so each one gets a number.
    supply = (f"{text} {number}" for number, text in enumerate(itertools.cycle(texts)))
    started = time.perf_counter()

    async def caller() -> int:
        count = 0
        while time.perf_counter() - started < seconds:
            await ask(list(itertools.islice(supply, size)))
            count += size
        return count

    counts = await asyncio.gather(*(caller() for _ in range(callers)))
    return {"rate": sum(counts) / (time.perf_counter() - started)}


def print_speeds(servers: dict[str, Server], texts: list[str], rounds: int, seconds: float) -> None:
    timed = {
        name: HttpServer(each.url + each.v1_path.format(each.name), each.process.pid, V1)
        for name, each in servers.items()
    }
    for each in timed.values():
        each.run(partial(workloads.warm_up, texts=texts))
    print("| Workload | Texts a second | With the audit | Ratio |\n|---|---|---|---|")
    for workload, (callers, size) in CALLERS.items():
        rates: dict[str, list[float]] = defaultdict(list)
        for number in range(rounds):
            order = random.Random(number).sample(texts, len(texts))
            send = partial(steady, texts=order, callers=callers, size=size, seconds=seconds)
            for name in in_turn(list(timed), number):
                rates[name].append(timed[name].run(send)[0]["rate"])
        ratios = [own / plain for own, plain in zip(rates["audited"], rates["plain"])]
        cells = cell(rates["plain"], 0), cell(rates["audited"], 0), cell(ratios, 3)
        print(f"| {workload} | {' | '.join(cells)} |", flush=True)
    for each in timed.values():
        each.tree.resume()


def undecided_texts(server: Server, texts: list[str]) -> list[str]:
    words, draw = " ".join(texts).split(), random.Random(0)
    found: list[str] = []
    while len(found) < UNDECIDED_TEXTS:
        garbled = [" ".join(draw.choices(words, k=4)) for _ in range(workloads.BULK)]
        scores = [each["score"] for each in server.predict(garbled)]
        found += [text for text, score in zip(garbled, scores) if score < UNDECIDED_SCORE]
    return found


def audits_of(server: Server) -> str:
    total = server.metric("audited_items_total")
    missed = server.metric("audited_items_total", outcome="disagreed")
    return f"{total:.0f} items have been audited, and {missed:.0f} disagreed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path, help="A file with a text on each line.")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--shift-seconds", type=float, default=600, help="When to give up.")
    options = parser.parse_args()
    texts = read_texts(options.texts)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        archive = pack(MODEL, folder, "--set", "runtime=onnx", "--set", "precision=int8")
        servers = {name: stack.enter_context(serve(archive, *FLAGS[name])) for name in FLAGS}
        audited = servers["audited"]
        print(f"{cpu_name()}; {options.rounds} rounds of {options.seconds:g} s\n")
        print_speeds(servers, texts, options.rounds, options.seconds)
        if audited.metric("audit_fallbacks_total"):
            sys.exit(f"Steady traffic tripped the audit: {audits_of(audited)}.")
        print(f"\nSteady traffic did not trip the audit: {audits_of(audited)}.", flush=True)
        shifted, started = undecided_texts(servers["plain"], texts), time.monotonic()
        for text in itertools.cycle(shifted):
            audited.predict([text])
            time.sleep(0.2)
            seconds = time.monotonic() - started
            if audited.metric("audit_fallbacks_total"):
                print(f"The shift tripped it after {seconds:.0f} s: {audits_of(audited)}.")
                return
            if seconds > options.shift_seconds:
                sys.exit(f"The shift had not tripped it in {seconds:.0f} s: {audits_of(audited)}.")


if __name__ == "__main__":
    main()
