"""One request of 512 sentences: a stock TorchServe handler beside surehand on both servers."""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from measuring import MODEL, REPO, cpu_name, read_texts

from surehand.archive.hub import download

sys.path.append(str(REPO / "tests"))
from support.servers import pack, plain_archive, serve, stock_torchserve

SIZE = 512
STOCK = "stock handler, TorchServe"


def start_servers(stack: ExitStack, budgets: list[int]) -> dict[str, Any]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    flags = ["--extra-files", download(MODEL), "--archive-format", "zip-store"]
    plain_archive(REPO / "benchmarks/stock_handler.py", folder / "stock", *flags)
    archive = pack(MODEL, folder / "packed")
    # One worker with every core and no batching delay is the peer's best for a lone request.
    properties = "load_models=all\ndefault_workers_per_model=1"
    servers = {
        STOCK: stock_torchserve(folder / "stock", "model", properties),
        "surehand, TorchServe": serve(archive, host="torchserve"),
        "surehand, KServe": serve(archive),
    }
    for budget in budgets:
        servers[f"surehand, KServe, max_batch_cost={budget}"] = serve(
            archive, "--set", f"max_batch_cost={budget}"
        )
    return {name: stack.enter_context(server) for name, server in servers.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budgets", type=int, nargs="*", default=[], help="token budgets to add")
    options = parser.parse_args()
    texts = read_texts(options.texts, SIZE)
    with ExitStack() as stack:
        servers = start_servers(stack, options.budgets)
        seconds: dict[str, list[float]] = {name: [] for name in servers}
        for server in servers.values():
            server.predict(texts[:32])
        for _ in range(options.rounds):
            answers = {}
            for name, server in servers.items():
                started = time.perf_counter()
                answers[name] = server.predict(texts)
                seconds[name].append(time.perf_counter() - started)
                for ours, theirs in zip(answers[name], answers[STOCK], strict=True):
                    assert ours["label"] == theirs["label"]
                    assert abs(ours["score"] - theirs["score"]) < 1e-4
    print(f"{cpu_name()}; median and range of {options.rounds} interleaved rounds\n")
    print("| | Seconds | Speed |\n|---|---|---|")
    for name, each in seconds.items():
        median = statistics.median(each)
        speed = statistics.median(seconds[STOCK]) / median
        print(f"| {name} | {median:.1f} ({min(each):.1f} to {max(each):.1f}) | {speed:.2f}x |")


if __name__ == "__main__":
    main()
