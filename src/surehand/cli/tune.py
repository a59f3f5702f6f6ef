"""`surehand tune`."""

from pathlib import Path
from typing import Annotated, Optional

import typer

from surehand.cli.console import echo
from surehand.cli.options import Column, ModelDir, Revision, parse_agreement, parse_seconds
from surehand.core.errors import SetupError, shorten


def tune(
    source: Annotated[
        str, typer.Argument(help="A handler file, model folder, Hugging Face id, .mar or URL.")
    ],
    samples: Annotated[
        Path,
        typer.Option(
            help="Your own inputs: a text on each line, CSV, TSV, JSON Lines, or a folder of files."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The model-config.yaml to write, for --config.")],
    column: Column = None,
    model_dir: ModelDir = None,
    revision: Revision = None,
    agreement: Annotated[
        str, typer.Option(metavar="PERCENT", help="How often answers must agree with float32's.")
    ] = "99.5",
    time: Annotated[str, typer.Option(metavar="SECONDS", help="The time to search for.")] = "180",
    max_latency: Annotated[
        Optional[str],
        typer.Option(metavar="TIME", help="For 95% of items sent alone, such as 50ms."),
    ] = None,
    config: Annotated[
        Optional[Path], typer.Option(help="To start from. Default: the one beside the handler.")
    ] = None,
    assignments: Annotated[
        Optional[list[str]],
        typer.Option("--set", metavar="KEY=VALUE", help="A setting not to search. Repeatable."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace --out if it exists.")] = False,
) -> None:
    """Find the fastest settings whose answers still agree."""
    import shlex
    from dataclasses import replace

    from surehand.core.model_config import ModelConfig
    from surehand.core.scratch import scratch_folder
    from surehand.evaluation.samples import read_samples
    from surehand.repository.sources import open_source
    from surehand.tune import run
    from surehand.tune.search import Goal

    given = assignments or []
    latency = None if max_latency is None else parse_seconds(max_latency, "--max-latency")
    goal = Goal(parse_agreement(agreement), latency, ModelConfig().with_assignments(given).chosen)
    options = run.TuneOptions(out, parse_seconds(time, "--time"), goal, force)
    options.check()
    items = read_samples(samples, column)
    if out.exists() and out.samefile(samples):
        raise SetupError(f"{out} holds the samples. Give --out another file, such as tuned.yaml.")
    first = shorten(ascii(items[0].file or items[0].item))
    echo(f"Read {len(items):,} different items. The first: {first}")
    with scratch_folder() as scratch:
        opened = open_source(source, model_dir, config, given, scratch, revision)
        opened.refuse_classic("tune", "Rewrite it as one, or serve it with --set")
        opened.unpack()
        opened = replace(opened, config=opened.config.with_assignments(given))
        run.tune(opened, items, options, scratch)
    echo(f"Wrote {out}. Give it to serve or pack with --config {shlex.quote(str(out))}.")
