"""The command, its table and its verdict."""

from __future__ import annotations

import argparse
import itertools
import math
import os
import resource
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence

import uvloop

from benchmarks import chaos
from benchmarks.chaos import streams
from benchmarks.chaos.plan import CRASHING, Plan
from benchmarks.chaos.run import IDLE_SECONDS, Run, wait_until
from benchmarks.chaos.target import WORKERS, Target, start
from benchmarks.measuring import cpu_name
from support.servers import HOSTS

REQUESTS = {"kserve": 1_000_000, "torchserve": 100_000}
STREAMS = {"kserve": 20_000, "torchserve": 4_000}
FAILURES_PER_BREAKAGE = 3
# The server limits its chunks for 10 minutes after such a crash, and then tries larger ones again.
SIZE_CRASHES_PER_10_MINUTES = 3
MOST_GROWTH = 1.10
MOST_PEAK = 1.25
LONG_RUN = 100_000  # A shorter run is all warming up, so its memory's growth is not judged.

EVENTS = {
    "loads": ["load"],
    "hangs": ["hang"],
    "crashes that an input caused": CRASHING,
    "workers broken for good": ["break"],
    "crashes that no input caused": ["abort"],
    "crashes by chunk size": ["size"],
}
FAULTS = (
    "hangs",
    "crashes that an input caused",
    "workers killed from outside",
    "workers broken for good",
    "requests after stdout and stderr closed",
)
BUILT_IN_FAULTS = (
    "crashes that no input caused",
    "crashes by chunk size",
    "crashing inputs sent again, and refused",
    "pipelined requests",
    "further requests in floods",
    "idle connections closed by the server",
    "workers replaced while the temporary folder was full",
)
FORBIDDEN = (
    "wrong answers",
    "good requests failed",
    "wrong errors",
    "unanswered",
    "crashing inputs sent again, and not refused",
    f"idle connections still open after {IDLE_SECONDS} s",
    "workers not replaced while the temporary folder was full",
    "descriptors gained",
    "unclean stops",
    "processes left",
    "files left",
)
OUTCOMES = (
    "right answers",
    "bad requests failed",
    "failed in a broken worker",
    "failed in a dead worker's batch",
)
FRONT_GROWTH = "front's memory, last tenth over second"
WORKER_GROWTH = "a worker's memory, after the last fault"
FRONT_PEAK = "front's peak memory, over that at the start"
ROWS = (
    *("requests", "seconds", "loads", *FAULTS, *BUILT_IN_FAULTS, *OUTCOMES, *FORBIDDEN),
    *(FRONT_GROWTH, FRONT_PEAK, WORKER_GROWTH),
)


async def measure(target: Target, plan: Plan) -> Counter[str]:
    run = Run(target, plan)
    descriptors, started = target.descriptors(), time.monotonic()
    await run.run()
    if (code := target.server.process.poll()) is not None:
        sys.exit(f"\nFailed: the server exited with code {code}.")
    result = Counter({"requests": plan.requests, "seconds": round(time.monotonic() - started)})
    result.update({row: len(target.events(*kinds)) for row, kinds in EVENTS.items()})
    result.update(run.counts)
    front, workers = run.front_bytes, run.worker_bytes
    result[FRONT_GROWTH] = _growth(front[10:20], front[-10:])
    result[WORKER_GROWTH] = _growth(workers[-20:-15], workers[-5:])
    result[FRONT_PEAK] = _growth(front[:1], [target.front_peak_bytes()])
    await wait_until(lambda: len(target.workers()) == WORKERS)
    await wait_until(lambda: target.descriptors() <= descriptors, seconds=10)
    result["descriptors gained"] = max(0, target.descriptors() - descriptors)
    result.update(target.stop())
    return result


def _growth(early: list[int], late: list[int]) -> float:
    return round(statistics.median(late) / max(statistics.median(early), 1), 3)


def complaints(result: Counter[str], is_built_in: bool) -> list[str]:
    limits = dict.fromkeys(FORBIDDEN, 0) | {
        "failed in a broken worker": FAILURES_PER_BREAKAGE * result["workers broken for good"],
        "crashes by chunk size": SIZE_CRASHES_PER_10_MINUTES * math.ceil(result["seconds"] / 600),
    }
    if is_built_in:  # Java grows at first, as it compiles.
        limits[FRONT_PEAK] = MOST_PEAK
    if result["requests"] >= LONG_RUN:
        limits |= dict.fromkeys([FRONT_GROWTH, WORKER_GROWTH], MOST_GROWTH)
    required = FAULTS + BUILT_IN_FAULTS if is_built_in else FAULTS
    return [
        *(
            f"{row}: {result[row]:,}, over {most}"
            for row, most in limits.items()
            if result[row] > most
        ),
        *(f"{row}: none, so that fault was not tested" for row in required if not result[row]),
    ]


def run_requests(options: argparse.Namespace) -> list[str]:
    results, failed = {}, []
    for host in options.server:
        requests = options.requests or REQUESTS[host]
        plan = Plan(requests, options.rounds, options.seed, is_built_in=host == "kserve")
        with start(host) as target:
            results[host] = uvloop.run(measure(target, plan))
        failed += [f"{host}, {each}" for each in complaints(results[host], plan.is_built_in)]
    print_table(results, ROWS)
    return failed


def run_streams(options: argparse.Namespace) -> list[str]:
    results, failed = {}, []
    for host, handler in itertools.product(options.server, streams.HANDLERS):
        requests, name = options.streams or STREAMS[host], f"{host}, {handler}"
        with start(host, f"unruly_streams.py:{handler}") as target:
            run = streams.StreamRun(
                target, requests, options.rounds, options.seed, host == "kserve"
            )
            results[name] = uvloop.run(run.run())
        failed += [f"{name}, {each}" for each in streams.complaints(results[name])]
    print_table(results, streams.ROWS)
    return failed


def print_table(results: dict[str, Counter[str]], rows: Sequence[str]) -> None:
    print(f"| | {' | '.join(results)} |\n|---|{'---|' * len(results)}")
    for row in rows:
        print(f"| {row} | {' | '.join(f'{result[row]:,}' for result in results.values())} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=chaos.__doc__)
    parser.add_argument("--server", choices=HOSTS, nargs="+", default=HOSTS)
    parser.add_argument("--requests", type=int, help="a million, or 100,000 on TorchServe; 0 skips")
    parser.add_argument("--streams", type=int, help="20,000, or 4,000 on TorchServe; 0 skips")
    parser.add_argument("--rounds", type=int, default=10, help="how often each fault happens")
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(2), "big"))
    options = parser.parse_args()
    print(f"{cpu_name()}; seed {options.seed}\n", flush=True)
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_descriptors, most_descriptors))
    failed = []
    if options.requests != 0:
        failed += run_requests(options)
    if options.streams != 0:
        failed += run_streams(options)
    sys.exit("\n  ".join(["\nFailed:", *failed]) if failed else 0)


if __name__ == "__main__":
    main()
