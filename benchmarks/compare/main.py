"""The command line: run the measurements, then write the report and the chart."""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

from benchmarks.compare import chart, preparing, report
from benchmarks.compare.checking import WrongAnswer
from benchmarks.compare.factory import ServerFactory
from benchmarks.compare.results import (
    MODELS,
    NEED_TUNING,
    TASKS,
    TITLES,
    WORKLOADS,
    Results,
    Section,
)
from benchmarks.compare.runner import Runner
from benchmarks.compare.workloads import BULK
from benchmarks.measuring import REPO, cpu_name, read_texts
from surehand.repository.hub import download

_PACKAGES = ("torch", "transformers", "onnxruntime", "kserve", "torchserve", "litserve", "mosec")


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    file = options.out / "results.json"
    if not options.redraw:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended.
        try:
            _measure(options, file)
        except WrongAnswer as error:
            sys.exit(f"Wrong answer: {error}")
    results = Results.load(file)
    text = report.to_markdown(results)
    (options.out / "report.md").write_text(text, "utf-8")
    chart.draw(results, options.out / "chart.svg")
    print(text)


def split_texts(file: Path | None) -> tuple[list[str], list[str]]:
    """Split the texts into those that are measured and those that `surehand tune` may see."""
    texts = list(dict.fromkeys(read_texts(file)))
    if len(texts) < 2:
        sys.exit(f"{file} needs at least two different texts, one on each line.")
    judged = min(BULK, len(texts) * 3 // 5)
    return texts[:judged], texts[judged:]


def _measure(options: Namespace, file: Path) -> None:
    texts, samples = split_texts(options.texts)
    origin = options.texts.name if options.texts else "the project's own sentences"
    results = Results(
        f"the first {len(texts)} of {origin}",
        {name: version(name) for name in _PACKAGES},
        Results.load(file).sections if options.append else {},
    )
    options.out.mkdir(parents=True, exist_ok=True)
    results.save(file)
    for device, hardware in _devices(options.devices).items():
        for task in options.models:
            if task == "no-op" and device != "cpu":
                continue
            model = options.folder.get(task) or MODELS.get(task, "")
            section = results.sections[f"{task} on {device}"] = Section(
                task, Path(model).name, device, hardware
            )
            folder = Path(model).resolve() if task in options.folder else None
            folder = folder or (download(model) if model else None)
            config = _tuned_config(options, section, folder, samples)
            with tempfile.TemporaryDirectory() as scratch:
                factory = ServerFactory(section, folder, config, texts, Path(scratch))
                with Runner(factory, options.seconds, lambda: results.save(file)) as runner:
                    _run(runner, factory, options)


def _run(runner: Runner, factory: ServerFactory, options: Namespace) -> None:
    for row in TITLES:
        if row in options.servers and factory.has(row):
            runner.start(row)
    runner.run_rounds([name for name in WORKLOADS if name in options.workloads], options.rounds)
    if "scale" in options.workloads and factory.section.task == "classifier":
        runner.run_scale()


def _devices(wanted: list[str] | None) -> dict[str, str]:
    import torch

    found = {"cpu": cpu_name()}
    if torch.cuda.is_available():
        found["cuda:0"] = f"{torch.cuda.get_device_name(0)}, with {cpu_name()}"
    if not set(wanted or ()) <= set(found):
        sys.exit("torch finds no GPU. Leave cuda:0 out of --devices.")
    return {device: found[device] for device in wanted or found}


def _tuned_config(
    options: Namespace, section: Section, folder: Path | None, samples: list[str]
) -> Path | None:
    """The classifier is tuned here. Another model gets a tuned row only with `--tuned`."""
    if not set(NEED_TUNING) & set(options.servers):
        return None
    if section.task in options.tuned and section.device == "cpu":
        return Path(options.tuned[section.task]).resolve()
    if section.task != "classifier":
        return None
    config = options.out.resolve() / f"classifier-{section.device.partition(':')[0]}.yaml"
    preparing.tune(folder, samples, section.device, config)
    return config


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
    add("--rounds", type=int, default=3, help="for the classifier and the no-op")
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
