"""The built-in server of the working tree beside that of a commit, to show any change in speed."""

from __future__ import annotations

import argparse
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.compare import workloads
from benchmarks.compare.checking import Checker
from benchmarks.compare.servers import when_ready
from benchmarks.measuring import MODEL, REPO, cell, cpu_name, in_turn, read_texts
from benchmarks.peers import peer_model
from support.servers import serve
from surehand.repository.hub import download

TITLES = {
    "lone": ("One caller, ms", 2),
    "crowd": (f"{workloads.CALLERS} callers, texts a second", 0),
    "bulk": (f"{workloads.BULK} texts at once, texts a second", 0),
}
NOW = "Working tree"


def check_out(commit: str, folder: Path) -> Path:
    """Return a folder from which `import surehand` gets that commit's code."""
    tar = subprocess.check_output(["git", "archive", commit, "src"], cwd=REPO)
    subprocess.run(["tar", "-x", "-C", folder], input=tar, check=True)
    return folder / "src"


def measure(
    task: str, sources: dict[str, Path], texts: list[str], rounds: int, scratch: Path
) -> dict[str, dict[str, list[float]]]:
    """Return each workload's figures, by version of the code."""
    is_no_op = task == "no-op"
    if is_no_op:
        (scratch / task).mkdir()
        model, weights = shutil.copy(REPO / "benchmarks/compare/no_op.py", scratch / task), ""
    else:
        model = weights = str(download(MODEL))
    distinct = sorted(set(texts), key=len)
    reference = dict(zip(distinct, peer_model.load(peer_model.Setup(task, weights))(distinct, 16)))
    load = workloads.Load(calls=480 if is_no_op else 24, seconds=1.5)
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        servers = {}
        for name, source in sources.items():
            process = serve(model, "--name", "model", env={"PYTHONPATH": str(source)})
            ready = when_ready(stack.enter_context(process), "/v1/models/model:predict")
            servers[name] = stack.enter_context(ready)
            servers[name].run(partial(workloads.crowd, texts=texts, seconds=1))
        for number in range(rounds):
            print(f"{task}: round {number + 1} of {rounds}", file=sys.stderr)
            for kind in TITLES:
                workload = workloads.planned(kind, texts, load)
                for name in in_turn(list(servers), number):
                    found, exchanges = servers[name].run(workload)
                    Checker(name, reference, is_lossy=False).check(exchanges)
                    figures[kind][name].append(found[kind])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--texts", type=Path, help="a text on each line, up to any tab")
    parser.add_argument("--tasks", nargs="+", choices=["no-op", "classifier"])
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended.
    texts = read_texts(options.texts, workloads.BULK)
    print(f"{cpu_name()}; median and range of {options.rounds} interleaved rounds.")
    with tempfile.TemporaryDirectory() as folder:
        sources = {options.commit: check_out(options.commit, Path(folder)), NOW: REPO / "src"}
        for task in options.tasks or ["no-op", "classifier"]:
            figures = measure(task, sources, texts, options.rounds, Path(folder))
            print(f"\n| {task} | {' | '.join(sources)} | Ratio, round by round |\n{'|---' * 4}|")
            for kind, (title, digits) in TITLES.items():
                before, now = (figures[kind][name] for name in sources)
                ratios = [ours / theirs for ours, theirs in zip(now, before)]
                cells = cell(before, digits), cell(now, digits), cell(ratios, 2)
                print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
