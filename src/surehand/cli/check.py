"""`surehand check`."""

import os
from enum import Enum
from pathlib import Path
from typing import Annotated, Optional

import typer

from surehand.core.errors import SetupError


class Format(str, Enum):
    text = "text"
    json = "json"


def check(
    path: Annotated[
        Path,
        typer.Argument(
            help="A config.properties, model-config.yaml, archive, model store or `pack` folder."
        ),
    ],
    model_store: Annotated[
        Optional[Path],
        typer.Option(help="The archives that a config.properties is for. Default: its own."),
    ] = None,
    output: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="How to print the findings.")
    ] = Format.text,
    fix: Annotated[bool, typer.Option("--fix", help="Make the safe fixes, in place.")] = False,
) -> None:
    """Say what TorchServe will really do with a config or an archive."""
    from surehand.check.linter import check_path
    from surehand.check.redaction import printable
    from surehand.check.report import as_json, as_text

    try:
        report = check_path(path, model_store, fix)
        text = as_json(report) if output is Format.json else as_text(report)
    except Exception as error:  # A traceback would exit with 1, the code for "found errors".
        typer.echo(f"error: {printable(_reason(error, path))}", err=True)
        raise typer.Exit(2) from None
    typer.echo(text, color=False if os.environ.get("NO_COLOR") else None)
    raise typer.Exit(1 if report.errors else 0)


def _reason(error: Exception, path: Path) -> str:
    if isinstance(error, SetupError):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.filename or path}: {error.strerror}."
    # The error's text is left out, because it may quote a secret.
    return f"{path} could not be checked ({type(error).__name__}). That is a fault in surehand."
