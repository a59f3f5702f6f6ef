"""Measure text generation on surehand and on other servers, and print the tables as Markdown."""

from __future__ import annotations

import argparse
import json
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

from benchmarks.compare.preparing import read_settings
from benchmarks.generation import runner
from benchmarks.generation.callers import CALLERS
from benchmarks.generation.models import MODELS, Reference, split_prompts
from benchmarks.generation.report import Row, to_markdown
from benchmarks.generation.servers import ENTRANTS, THREADS, Entrant, Files
from benchmarks.measuring import REPO, cpu_name, in_turn
from surehand.repository.hub import download

_TUNING_PROMPTS = 80
_BEGAN = time.monotonic()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--servers", nargs="*", choices=ENTRANTS, default=list(ENTRANTS))
    add("--workloads", nargs="+", choices=runner.WORKLOADS, default=runner.WORKLOADS)
    add("--rounds", type=int, default=1)
    add("--requests", type=int, default=2 * CALLERS, help=f"for the {CALLERS} callers together")
    add("--lone-requests", type=int, default=3)
    add("--tune-flags", default="", help="for `surehand tune`")
    add("--keep-tuned", action="store_true", help="use OUT/MODEL-tuned.yaml if it exists")
    add("--variant", action="append", default=[], metavar="SERVER=FLAGS", help="add a row")
    add("--append", action="store_true", help="keep the saved rows that this run leaves out")
    add("--out", type=Path, default=REPO / "benchmarks/results/generation")
    return parser.parse_args()


def chosen(options: argparse.Namespace, is_decoder: bool) -> dict[str, Entrant]:
    entrants = {name: ENTRANTS[name] for name in options.servers}
    for variant in options.variant:
        name, _, flags = variant.partition("=")
        usual = ENTRANTS[name]
        title = f"{usual.title}, `{flags}`"
        entrants[variant] = usual._replace(title=title, flags=f"{usual.flags} {flags}")
    return {name: each for name, each in entrants.items() if is_decoder or not each.gguf}


def say(message: str) -> None:
    print(f"{time.monotonic() - _BEGAN:4.0f} s  {message}", file=sys.stderr, flush=True)


def run(name: str, options: argparse.Namespace) -> str:
    """Measure one model. The results are saved after each server, and the report is returned."""
    model, out = MODELS[name], options.out.absolute()
    folder = download(model.id)
    files = Files(folder, model.is_decoder, out, out / f"{name}-tuned.yaml")
    prompts, samples = split_prompts(model, options.requests, _TUNING_PROMPTS)
    plan = runner.Plan(Reference(folder, prompts, out), options.workloads, options.lone_requests)
    entrants = chosen(options, model.is_decoder)

    saved = out / f"{name}.json"
    earlier = json.loads(saved.read_text()) if options.append and saved.exists() else {}
    rows = {key: Row(**fields) for key, fields in earlier.items()}
    rows |= {
        key: Row(each.title, each.flags, each.peer_precision) for key, each in entrants.items()
    }

    def save() -> str:
        saved.write_text(json.dumps({key: asdict(row) for key, row in rows.items()}, indent=1))
        report = f"{to_markdown(model.id, rows)}\n{describe(plan.reference, files, rows)}\n"
        saved.with_suffix(".md").write_text(report, "utf-8")
        return report

    for precision in filter(None, (each.gguf for each in entrants.values())):
        files.gguf(precision)
    if "tuned" in entrants and not (options.keep_tuned and files.tuned.exists()):
        try:
            files.tune(samples, shlex.split(options.tune_flags))
        except subprocess.CalledProcessError:
            rows["tuned"].failure = "`surehand tune` ended with an error."
            del entrants["tuned"]
    say(f"{name}: starting {len(entrants)} servers")
    with runner.started(entrants, files, rows) as servers:
        for number in range(options.rounds):
            for key in in_turn(list(servers), number):
                plan.measure(servers[key], row := rows[key])
                latest = (f"{column} {values[-1]:.1f}" for column, values in row.figures.items())
                say(f"{row.title}: {row.failure or ', '.join(latest)}")
                save()
    return save()


def describe(reference: Reference, files: Files, rows: dict[str, Row]) -> str:
    prompts, answers = (
        [len(reference.tokens(text)) for text in texts] for texts in zip(*reference.answers.items())
    )
    text = (
        f"The {len(prompts)} prompts have {_spread(prompts)}, and the answers {_spread(answers)}."
    )
    if "tuned" in rows and files.tuned.exists():
        settings = (f"`{key}: {value}`" for key, value in read_settings(files.tuned).items())
        text += f"\nThe tuned settings are {', '.join(settings) or 'the defaults'}."
    return text


def _spread(lengths: list[int]) -> str:
    return f"{min(lengths)} to {max(lengths)} tokens ({sum(lengths):,} in all)"


def main() -> None:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are ended.
    options.out.mkdir(parents=True, exist_ok=True)
    print(f"{cpu_name()}; threads for each server: {THREADS}; rounds: {options.rounds}.\n")
    for name in options.models:
        print(run(name, options), flush=True)


if __name__ == "__main__":
    main()
