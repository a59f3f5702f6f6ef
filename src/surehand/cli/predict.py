"""`surehand predict`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Optional

import typer

from surehand.cli.console import echo
from surehand.cli.options import Assignments, ModelDir, Revision, Untrusted, Workers
from surehand.cli.serve import overrides_from
from surehand.core.errors import SetupError, quote, shorten
from surehand.core.logs import log_to_stderr
from surehand.core.scratch import scratch_folder


def predict(
    source: Annotated[
        str, typer.Argument(help="A handler file, model folder, Hugging Face id, .mar or URL.")
    ],
    input_path: Annotated[
        Path,
        typer.Option(
            "--input", help="CSV, TSV, JSON Lines, Parquet, text, or a folder of images or sounds."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(help="A .jsonl of answers, or a .csv or .parquet of the input with answers."),
    ],
    columns: Annotated[
        Optional[list[str]],
        typer.Option(
            "--column", metavar="NAME", help="A column to score, or KEY=NAME. Repeatable."
        ),
    ] = None,
    parameters: Annotated[
        Optional[list[str]],
        typer.Option("--parameter", metavar="KEY=VALUE", help="For the handler. Repeatable."),
    ] = None,
    header: Annotated[
        bool, typer.Option(help="Whether a CSV or TSV starts with titles. If not, they are 1, 2...")
    ] = True,
    model_dir: ModelDir = None,
    revision: Revision = None,
    workers: Workers = None,
    config: Annotated[
        Optional[Path],
        typer.Option(help="A model-config.yaml. Default: the one beside the handler."),
    ] = None,
    assignments: Assignments = None,
    untrusted: Untrusted = False,
    force: Annotated[
        bool, typer.Option("--force", help="Start again, and replace --output if it exists.")
    ] = False,
    keep_going: Annotated[
        bool,
        typer.Option("--keep-going", help="Never stop for an outage: every failure is its row's."),
    ] = False,
) -> None:
    """Score a file with no server. Run it again to resume."""
    from contextlib import closing
    from dataclasses import replace

    from surehand.cli.progress import RowProgress
    from surehand.repository.sources import open_source
    from surehand.scoring.run import PredictOptions, ScoringRun

    given = assignments or []
    overrides = overrides_from({"workers": workers}, given)
    log_to_stderr(overrides.settings.log_format, overrides.settings.log_level)
    options = PredictOptions(
        input_path, output, columns or (), _parameters(parameters or ()), header, force, keep_going
    )
    with closing(RowProgress()) as progress, scratch_folder() as scratch:
        run = ScoringRun(options, progress)
        model = open_source(source, model_dir, config, given, scratch, revision, untrusted)
        model.refuse_classic("predict", "Rewrite it as one, or give it to `surehand serve`")
        model.unpack()
        chosen = model.config.overridden_by(overrides)
        log_to_stderr(chosen.settings.log_format, chosen.settings.log_level)
        try:
            summary = run.run(replace(model, config=chosen))
        except KeyboardInterrupt:
            progress.note(f"Stopped. Run it again{' without --force' if force else ''} to resume.")
            raise
    if progress.scored:
        rate = progress.scored / progress.seconds
        echo(f"Scored {progress.scored:,} rows in {progress.seconds:,.2f} s, {rate:,.1f} a second.")
    answered = summary.rows - summary.failed
    echo(f"{output} has {summary.rows:,} rows: {answered:,} answered, {summary.failed:,} failed.")
    for code, failure in sorted(summary.failures.items(), key=lambda each: -each[1]["count"]):
        first = repr(shorten(failure["error"], 200))[1:-1]  # It may quote the input.
        echo(f"  {failure['count']:,} {code}, first at row {failure['row']}: {first}")


def _parameters(assignments: Sequence[str]) -> dict[str, str]:
    """A value stays text, which the annotation of its parameter converts."""
    parameters = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not (equals and key.strip()):
            raise SetupError(f"--parameter takes key=value, not {quote(assignment)}.")
        if key.strip() in parameters:
            raise SetupError(f"--parameter {quote(key)} is given twice. Leave one out.")
        parameters[key.strip()] = value
    return parameters
