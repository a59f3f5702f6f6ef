"""The command line: run the measurements, then write the report and the chart."""

from __future__ import annotations

import argparse
import hashlib
import re
import signal
import sys
import tempfile
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

from benchmarks.compare import chart, inputs, preparing, report
from benchmarks.compare.cases import CASES, IMAGES, PASSAGES
from benchmarks.compare.checking import WrongAnswer
from benchmarks.compare.factory import ServerFactory
from benchmarks.compare.model_folders import folder_for
from benchmarks.compare.results import WORKLOADS, Results, Section, key_of
from benchmarks.compare.rows import NEED_TUNING, TITLES
from benchmarks.compare.runner import Runner
from benchmarks.compare.servers import PEER_CODE
from benchmarks.compare.workloads import Load
from benchmarks.measuring import REPO, cpu_name
from surehand.repository.hub import download

_PACKAGES = (
    *("torch", "transformers", "sentence-transformers", "simpletransformers", "onnxruntime"),
    *("kserve", "torchserve", "litserve", "mosec"),
)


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


def _measure(options: Namespace, file: Path) -> None:
    texts, _ = inputs.split_texts(options.texts)
    origin = options.texts.name if options.texts else "the project's own sentences"
    results = Results(
        f"from the first {len(texts)} of {origin}",
        _versions(),
        Results.load(file).sections if options.append else {},
    )
    options.out.mkdir(parents=True, exist_ok=True)
    results.save(file)
    for device, hardware in _devices(options.devices).items():
        for name in options.models:
            if name != "no-op" or device == "cpu":
                with tempfile.TemporaryDirectory() as scratch:
                    factory = _factory(options, name, device, hardware, Path(scratch))
                    with Runner(factory, lambda: results.save(file)) as runner:
                        _measure_model(options, name, hardware, factory, runner, results)


def _factory(
    options: Namespace, name: str, device: str, hardware: str, scratch: Path
) -> ServerFactory:
    case = CASES[name]
    if not case.model:
        return ServerFactory(case, device, None, None, [], scratch, scratch)
    source = options.folder.get(name) or download(case.model)
    kept = options.out.resolve() / "prepared" / f"{name}-{_digest(source)}"
    folder = folder_for(case.task, source, kept)
    texts, samples = inputs.split_texts(options.texts)
    if IMAGES in case.loads:
        texts = samples = inputs.images(case.tune_samples, seed=1)
    file = kept / f"tuned-{_digest(options.texts and options.texts.name, hardware)}.yaml"
    config = _tuned_config(options, name, folder, samples, device, file)
    return ServerFactory(case, device, folder, config, texts, kept, scratch)


def _digest(*parts: object) -> str:
    """Part of a kept file's name, so that it is not used for other weights, texts or hardware."""
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:8]


def _measure_model(
    options: Namespace,
    name: str,
    hardware: str,
    factory: ServerFactory,
    runner: Runner,
    results: Results,
) -> None:
    case, device = factory.case, factory.device
    model = options.folder[name].name if name in options.folder else Path(case.model).name
    rows = [row for row in TITLES if row in (options.servers or case.rows) and factory.has(row)]
    names = [each for each in WORKLOADS if each in options.workloads]
    for kind, usual in case.loads.items():
        if kind == PASSAGES and options.no_passages:
            continue
        load = _limited(usual, options)
        section = Section(case.task, model, device, hardware, kind, load)
        section.tuned_settings = factory.tuned_settings
        if kind != PASSAGES:
            section.searches = factory.searches
        results.sections[key_of(name, kind, device)] = section
        items = _items(kind, options, factory.folder, max(load.calls, load.callers, load.bulk))
        rounds = options.rounds or (1 if kind == PASSAGES else case.rounds)
        runner.measure(section, items, rows, names, rounds)
        if "limit" in options.workloads and factory.folder and device == "cpu":
            section.limits = _limits(case.task, factory.folder, items)
            results.save(options.out / "results.json")
        if "scale" in options.workloads and section.has_every_workload:
            runner.run_scale()


def _limits(task: str, folder: Path, items: list[str]) -> dict[str, float]:
    """Loading a handler sets variables that later peers would inherit, so use another process."""
    from benchmarks.compare.arithmetic_limit import limits

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(limits, task, folder, items).result()


def _limited(load: Load, options: Namespace) -> Load:
    *counts, seconds = load
    counts = [min(count, options.max_items or count) for count in counts]
    return Load(*counts, seconds if options.seconds is None else options.seconds)


def _items(kind: str, options: Namespace, folder: Path | None, count: int) -> list[str]:
    if kind == IMAGES:
        return inputs.images(count, seed=0)
    texts, _ = inputs.split_texts(options.texts)
    return inputs.passages(texts, folder, count) if kind == PASSAGES else texts[:count]


def _versions() -> dict[str, str]:
    """Those of this environment, and the pins of the peers that have their own."""
    pins = "".join(file.read_text() for file in sorted(PEER_CODE.glob("requirements/*.txt")))
    own = re.findall(r"(?m)^(infinity-emb|fastembed|optimum-onnx)\S*==(\S+)", pins)
    return {**{name: version(name) for name in _PACKAGES}, **dict(own)}


def _devices(wanted: list[str] | None) -> dict[str, str]:
    import torch

    found = {"cpu": cpu_name()}
    if torch.cuda.is_available():
        found["cuda:0"] = f"{torch.cuda.get_device_name(0)}, with {cpu_name()}"
    if not set(wanted or ()) <= set(found):
        sys.exit("torch finds no GPU. Leave cuda:0 out of --devices.")
    return {device: found[device] for device in wanted or found}


def _tuned_config(
    options: Namespace, name: str, folder: Path, samples: list[str], device: str, config: Path
) -> Path | None:
    case = CASES[name]
    if not set(NEED_TUNING) & set(options.servers or case.rows):
        return None
    if name in options.tuned and device == "cpu":
        return options.tuned[name]
    if not case.tune_seconds:
        return None
    if options.retune or not config.exists():
        config.parent.mkdir(parents=True, exist_ok=True)
        flags = ["--set", f"device={device}", "--time", str(options.tune_time or case.tune_seconds)]
        preparing.tune(case.task, folder, samples[: case.tune_samples], flags, config)
    return config


def _for_a_model(text: str) -> tuple[str, Path]:
    name, _, value = text.partition("=")
    if name not in CASES or not value or not Path(value).exists():
        raise argparse.ArgumentTypeError(
            f"give one of --models and a path that exists, as in classifier=PATH, not {text!r}"
        )
    return name, Path(value).resolve()


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compare", description="surehand beside other model servers."
    )
    add = parser.add_argument
    pairs = {"type": _for_a_model, "action": "append", "default": []}
    usual = [*WORKLOADS, "limit"]
    add("--texts", type=Path, metavar="FILE", help="a text on each line, up to any tab")
    add("--models", nargs="+", choices=CASES, default=list(CASES))
    add("--servers", nargs="+", choices=TITLES, help="default: those that can win on each model")
    add("--workloads", nargs="+", choices=[*usual, "scale"], default=usual)
    add("--no-passages", action="store_true")
    add("--devices", nargs="+", choices=["cpu", "cuda:0"], help="default: each that there is")
    add("--rounds", type=int, help="default: 3 for the classifier and the no-op, else 1")
    add("--seconds", type=float, help="the length of a crowd measurement")
    add("--max-items", type=int, metavar="N", help="a limit on every workload, for a quick check")
    add("--retune", action="store_true", help="do not use the tuned settings of an earlier run")
    add("--tune-time", type=int, metavar="SECONDS", help="default: 45 to 90, by model")
    add("--tuned", **pairs, metavar="MODEL=FILE", help="what `surehand tune` wrote for this CPU")
    add("--folder", **pairs, metavar="MODEL=FOLDER", help="another model of that kind")
    add("--out", type=Path, default=REPO / "benchmarks/results", metavar="FOLDER")
    add("--append", action="store_true", help="keep the saved results of models not run now")
    add("--redraw", action="store_true", help="run nothing, and report the saved results")
    options = parser.parse_args(arguments)
    for name in ("rounds", "seconds", "max_items", "tune_time"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if options.texts and not options.texts.is_file():
        parser.error(f"there is no file at {options.texts}")
    if (options.redraw or options.append) and not (options.out / "results.json").is_file():
        parser.error(f"there is no results.json in {options.out}")
    options.tuned, options.folder = dict(options.tuned), dict(options.folder)
    return options
