"""The command line."""

from __future__ import annotations

import argparse
from pathlib import Path

from benchmarks.compare.rows import MODELS, TASKS, TITLES, WORKLOADS
from benchmarks.measuring import REPO


def _for_a_model(text: str) -> tuple[str, str]:
    task, _, value = text.partition("=")
    if task not in MODELS or not Path(value).exists():
        raise argparse.ArgumentTypeError(
            f"give classifier=PATH or embedder=PATH, with a path that exists, not {text!r}"
        )
    return task, value


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare", description="surehand beside other model servers."
    )
    add = parser.add_argument
    names = [*WORKLOADS, "scale"]
    pairs = {"type": _for_a_model, "action": "append", "default": []}
    add("--texts", type=Path, metavar="FILE", help="a text on each line, up to any tab")
    add("--models", nargs="+", choices=TASKS, default=TASKS)
    add("--servers", nargs="+", choices=TITLES, default=list(TITLES))
    add("--workloads", nargs="+", choices=names, default=names)
    add("--devices", nargs="+", choices=["cpu", "cuda:0"], help="default: each that there is")
    add("--rounds", type=int, default=3, help="for the rows that a target rests on")
    add("--seconds", type=float, default=2.5, help="the length of a lone or crowd measurement")
    add("--tuned", **pairs, metavar="MODEL=FILE", help="what `surehand tune` wrote for this CPU")
    add("--folder", **pairs, metavar="MODEL=FOLDER", help="another model of that kind")
    add("--out", type=Path, default=REPO / "benchmarks/results", metavar="FOLDER")
    add("--append", action="store_true", help="keep the saved results of models not run now")
    add("--redraw", action="store_true", help="run nothing, and report the saved results")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    if options.texts and not options.texts.is_file():
        parser.error(f"there is no file at {options.texts}")
    if (options.redraw or options.append) and not (options.out / "results.json").is_file():
        parser.error(f"there is no results.json in {options.out}")
    options.tuned, options.folder = dict(options.tuned), dict(options.folder)
    return options
