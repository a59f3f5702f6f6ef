"""The whole run, and its report."""

from __future__ import annotations

import signal
import sys
import tempfile
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

from benchmarks.compare import chart, preparing, tables
from benchmarks.compare.checking import WrongAnswer
from benchmarks.compare.lineup import Lineup
from benchmarks.compare.options import parse
from benchmarks.compare.race import Race
from benchmarks.compare.results import Results, Section
from benchmarks.compare.rows import MODELS, NEED_TUNING, TITLES, WORKLOADS
from benchmarks.compare.workloads import BULK
from benchmarks.measuring import cpu_name, read_texts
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
    report = tables.report(results)
    (options.out / "report.md").write_text(report, "utf-8")
    chart.draw(results, options.out / "chart.svg")
    print(report)


def split_texts(file: Path | None) -> tuple[list[str], list[str]]:
    """Texts to measure and judge on, and other texts for `surehand tune`."""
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
        any(feature in cpu_name() for feature in ("vnni", "bf16")),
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
                lineup = Lineup(section, folder, config, texts, Path(scratch))
                with Race(lineup, options.seconds, lambda: results.save(file)) as race:
                    _run(race, lineup, options)


def _run(race: Race, lineup: Lineup, options: Namespace) -> None:
    for row in TITLES:
        if row in options.servers and lineup.has(row):
            race.start(row)
    race.run_rounds([name for name in WORKLOADS if name in options.workloads], options.rounds)
    if "scale" in options.workloads and lineup.section.task == "classifier":
        race.run_scale()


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
    """The targets are for the classifier, so only it is tuned unasked."""
    if not set(NEED_TUNING) & set(options.servers):
        return None
    if section.task in options.tuned and section.device == "cpu":
        return Path(options.tuned[section.task]).resolve()
    if section.task != "classifier":
        return None
    config = options.out.resolve() / f"classifier-{section.device.partition(':')[0]}.yaml"
    preparing.tune(folder, samples, section.device, config)
    return config
