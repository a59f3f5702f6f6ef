"""`surehand tune`, from the samples to the written config."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console

from surehand.core.acceleration.plan import AccelerationPlan, is_audited
from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig
from surehand.core.settings import Settings
from surehand.evaluation.samples import Sample
from surehand.repository.sources import ModelSource
from surehand.torchserve_files.generator.model_keys import model_config_text
from surehand.torchserve_files.writing import locked, write_atomically
from surehand.tune import report
from surehand.tune.pools import CandidateFailed, PoolLauncher
from surehand.tune.search import LATENCY_QUANTILE, Goal, Search
from surehand.tune.trials import Candidate, Trials

_WIDTH_IN_A_FILE = 140


@dataclass(frozen=True)
class TuneOptions:
    out: Path
    seconds: float
    goal: Goal
    force: bool = False

    def check(self) -> None:
        if self.out.is_dir():
            raise SetupError(f"{self.out} is a folder. Give --out a file, such as tuned.yaml.")
        if os.path.lexists(self.out) and not self.force:
            raise SetupError(f"{self.out} exists. Add --force to replace it.")
        folder = next(each for each in self.out.resolve().parents if each.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise SetupError(
                f"Cannot write {self.out}: {folder} is not a folder that you can write in."
            )


def tune(source: ModelSource, samples: list[Sample], options: TuneOptions, scratch: Path) -> None:
    if {"runtime", "precision"} <= set(options.goal.fixed):
        AccelerationPlan(source.config.settings).check_possible()
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_FILE
    bar = report.ProgressBar(console, options.seconds)
    with bar.progress:
        # An audit would take time from the trials, and could change their precision.
        unaudited = replace(source, config=source.config.with_settings({"agreement": None}))
        launcher = PoolLauncher(unaudited, scratch, bar.tick)
        trials = Trials(launcher, samples, options.seconds, bar.show)
        search = Search(trials, options.goal, source.config.chosen)
        kept = search.run()
        config = _tuned_config(source.config, kept, search, options.goal)
        no_audit = _why_no_audit(launcher, config, options.seconds)
    console.print(report.table(trials.candidates, kept))
    for line in report.notes(trials.candidates, search.skipped):
        console.print(line, soft_wrap=True)
    if not search.meets_latency(kept):
        raise SetupError(
            "No candidate that agrees is within --max-latency, so nothing was written. "
            f"The best takes {kept.latency(LATENCY_QUANTILE) * 1000:.1f} ms."
        )
    for line in report.conclusion(kept, trials.candidates, options.goal.agreement, trials.unread):
        console.print(line, soft_wrap=True)
    for name in sorted({"runtime", "precision"}.intersection(options.goal.fixed)):
        if kept.settings[name] != source.config.chosen[name].replace("native", "float32"):
            console.print(f"So the file has {name} {kept.settings[name]}, not what --set gave.")
    if "runtime" not in config.chosen:
        console.print("The file sets no runtime, so that ONNX Runtime can still be chosen.")
    if is_audited(config.settings):
        console.print(report.audit_note(config.chosen["agreement"], no_audit), soft_wrap=True)
    if no_audit:
        del config.chosen["agreement"]
    out = options.out.resolve()
    with locked(out.parent):
        options.check()
        write_atomically(out, model_config_text(config).encode())


def _tuned_config(config: ModelConfig, kept: Candidate, search: Search, goal: Goal) -> ModelConfig:
    chosen = {**config.chosen, **kept.settings}
    # Writing eager would stop `pack` or a generator from choosing ONNX Runtime, often the faster.
    is_reference = (chosen["runtime"], chosen["precision"]) == ("eager", "float32")
    if is_reference and "runtime" not in config.chosen and search.skipped_default():
        del chosen["runtime"]
    if not chosen["close_calls"]:
        del chosen["close_calls"]
    is_turned_off = "agreement" in config.chosen and config.settings.agreement is None
    if "agreement" not in goal.fixed and not is_turned_off:
        chosen["agreement"] = round(100 * goal.agreement, 6)
        if not is_audited(Settings(**chosen)):
            del chosen["agreement"]
    return replace(config, chosen=chosen)


def _why_no_audit(launcher: PoolLauncher, config: ModelConfig, seconds: float) -> str | None:
    """Only a load can tell whether the handler takes the audit, and has the memory for it."""
    if not is_audited(config.settings):
        return None
    try:
        with launcher.pool(config.chosen, time.monotonic() + seconds) as pool:
            pool.load()
    except CandidateFailed as error:
        return str(error)
    return None
