"""The entry point. Each command imports its work only when it runs, to keep `--help` fast."""

import signal
import sys
import traceback
from typing import Annotated

import typer

from surehand import __version__
from surehand.cli.check import check
from surehand.cli.compare import COULD_NOT_COMPARE, compare
from surehand.cli.config import config
from surehand.cli.console import echo, stop_signals
from surehand.cli.manifest import manifest
from surehand.cli.new import new
from surehand.cli.pack import pack
from surehand.cli.predict import predict
from surehand.cli.serve import serve
from surehand.cli.tune import tune
from surehand.core.errors import SetupError
from surehand.core.logs import log_to_stderr, logger, logs_json
from surehand.core.stdio import open_closed_streams, write_errors

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long flags short.
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        echo(f"surehand {__version__}")
        raise typer.Exit


@app.callback()
def _surehand(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """One model handler and one archive, for TorchServe, KServe and the built-in server."""


for _command in (new, serve, predict, pack, config, check, manifest, tune, compare):
    app.command()(_command)


def _failure_status() -> int:
    """For `compare`, as for `diff`, status 1 means that the two sides differ."""
    return COULD_NOT_COMPARE if sys.argv[1:2] == ["compare"] else 1


def _fail(cause: str) -> None:
    if logs_json():
        logger.error("%s", cause)
    else:
        print(f"error: {cause}", file=sys.stderr)
    sys.exit(_failure_status())


def _check_output() -> None:
    """A file that was cut short is an error. A reader that has had enough, like `head`, is not."""
    sys.stdout.flush()
    error = write_errors.get(1)
    if error and not isinstance(error, BrokenPipeError):
        _fail(f"The command ran, but its output could not be written: {error.strerror}.")


def main() -> None:
    open_closed_streams()
    log_to_stderr()
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)  # So that clean-ups run.
    try:
        app(prog_name="surehand")
    except SystemExit:
        _check_output()
        raise
    except SetupError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename or 'The system says'}: {error.strerror or error}.")
    except Exception:
        traceback.print_exc()
        sys.exit(_failure_status())
