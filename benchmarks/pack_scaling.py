"""Whether the commands take time in proportion to the size of their input.

    python benchmarks/pack_scaling.py

Each command runs on a model folder of 1,000 and of 10,000 files, and on a model-config.yaml of
0.1 MB and of nearly 1 MB, which is the limit. The time is CPU time, with that of child processes.
A ratio of 10 is in proportion. It is lower where the time for an empty input dominates.
"""

from __future__ import annotations

import argparse
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import cpu_name

from surehand.core.model_config import FILE_NAME

HANDLER = """
from surehand import Handler

class Echo(Handler):
    examples = ["a"]

    def predict(self, texts: list[str]):
        return texts
"""
COMMANDS = {
    "pack": ["pack", "project", "--name", "m", "--out", "dist", "--force"],
    "check": ["check", "dist"],
    "config": ["config", "--model-store", "dist", "--profile", "cpu"],
}
SCALES = (0, 1, 10)


def write_files(project: Path, scale: int) -> None:
    for number in range(1000 * scale):
        (project / f"shard-{number}.bin").write_bytes(b"0" * 100)


def write_options(project: Path, scale: int) -> None:
    lines = "".join(f"    label_{number:06}: {number}\n" for number in range(4000 * scale))
    (project / FILE_NAME).write_text(f"handler:\n  labels:\n{lines}")


def write_top_level_keys(project: Path, scale: int) -> None:
    lines = "".join(f"label_{number:010}: {number}\n" for number in range(4000 * scale))
    (project / FILE_NAME).write_text(lines)


INPUTS: dict[str, Callable[[Path, int], None]] = {
    "1,000 files": write_files,
    "0.1 MB of options": write_options,
    "0.1 MB of top-level keys": write_top_level_keys,
}


def cpu_seconds(arguments: list[str], folder: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "surehand", *arguments]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(write: Callable[[Path, int], None], scale: int, rounds: int) -> dict[str, float]:
    """The least time that each command took."""
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        project.mkdir()
        (project / "handler.py").write_text(HANDLER)
        write(project, scale)
        return {
            name: min(cpu_seconds(arguments, project.parent) for _ in range(rounds))
            for name, arguments in COMMANDS.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(f"{cpu_name()}\n")
    print("| Input at 1x | Command | Empty, s | 1x, s | 10x, s | 10x / 1x |")
    print("|---|---|---:|---:|---:|---:|")
    for title, write in INPUTS.items():
        times = [measure(write, scale, rounds) for scale in SCALES]
        for name in COMMANDS:
            empty, small, large = (each[name] for each in times)
            cells = f"{empty:.2f} | {small:.2f} | {large:.2f} | {large / small:.1f}"
            print(f"| {title} | `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
