"""The commands and their flags. Each imports its work when it runs, so `--help` is quick."""

import signal
import sys
import tempfile
from enum import Enum
from pathlib import Path
from typing import Annotated, Optional

import typer

from surehand import __version__
from surehand.cli.check import check
from surehand.cli.config import config
from surehand.cli.console import say, stop_signals
from surehand.cli.manifest import manifest
from surehand.cli.tune import tune
from surehand.core.errors import SetupError
from surehand.core.logs import log_to_stderr, logger, logs_json
from surehand.torchserve_files.generator.profiles import Profile

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long flags short.
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Server(str, Enum):
    kserve = "kserve"
    torchserve = "torchserve"


class PackedFor(str, Enum):
    kserve = "kserve"
    torchserve = "torchserve"
    mms = "mms"


ModelDir = Annotated[
    Optional[str],
    typer.Option(
        help="The folder or Hugging Face id that `load` gets. Default: the handler's folder."
    ),
]
Config = Annotated[
    Optional[Path], typer.Option(help="A model-config.yaml. Default: the one beside the handler.")
]
Assignments = Annotated[
    Optional[list[str]],
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A setting, or handler.KEY for an option. Repeatable."
    ),
]


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"surehand {__version__}")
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
    """One model handler and one archive, for TorchServe and KServe."""


@app.command()
def new(name: Annotated[Path, typer.Argument(help="The folder to make.")]) -> None:
    """Start a handler, with its config and a passing test."""
    from surehand.cli.scaffold import scaffold

    scaffold(name)


@app.command()
def serve(
    source: Annotated[
        str,
        typer.Argument(help="A handler file, model folder, Hugging Face id, archive or store."),
    ],
    server: Annotated[
        Server, typer.Option(case_sensitive=False, help="TorchServe needs Java.")
    ] = Server.kserve,
    model_dir: ModelDir = None,
    name: Annotated[Optional[str], typer.Option(help="The model's name in URLs.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="For HTTP. 0 takes a free one.")
    ] = 8080,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 0,
    workers: Annotated[
        Optional[str], typer.Option(metavar="COUNT", help="Default: one, or one for each GPU.")
    ] = None,
    timeout: Annotated[
        Optional[str], typer.Option(metavar="SECONDS", help="A request's deadline. Default: 600.")
    ] = None,
    config: Annotated[
        Optional[Path],
        typer.Option(help="A model-config.yaml or config.properties. Default: the one beside it."),
    ] = None,
    assignments: Assignments = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Swap in a changed handler or archive, on KServe.")
    ] = False,
) -> None:
    """Serve a model, or all of a store's, in the foreground.

    On KServe, callers must send the key in SUREHAND_API_KEY, if that is set.
    """
    from surehand.cli.ports import Address
    from surehand.cli.serving import Serving

    serving = Serving(
        source=source,
        on_torchserve=server is Server.torchserve,
        model_dir=model_dir,
        name=name,
        http=Address(host, port),
        grpc_port=grpc_port,
        config_file=config,
        flags={"workers": workers, "timeout": timeout},
        assignments=assignments or [],
        is_watched=watch,
    )
    with _scratch() as scratch:
        serving.run(Path(scratch).resolve())


@app.command()
def pack(
    source: Annotated[str, typer.Argument(help="A handler file, model folder or Hugging Face id.")],
    name: Annotated[str, typer.Option(help="The model's name in URLs.")],
    out: Annotated[
        Path, typer.Option(help="Gets model-store/NAME.mar and config/config.properties.")
    ],
    model_dir: ModelDir = None,
    version: Annotated[str, typer.Option(help="The model's version.")] = "1.0",
    config: Config = None,
    assignments: Assignments = None,
    profile: Annotated[
        Optional[Profile],
        typer.Option(case_sensitive=False, help="Tune TorchServe's config, as `config` does."),
    ] = None,
    server: Annotated[
        Optional[PackedFor],
        typer.Option(
            case_sensitive=False,
            help="Whose config to write. mms is Multi Model Server; the other two share one.",
        ),
    ] = None,
    keep: Annotated[
        Optional[list[str]],
        typer.Option(metavar="PATTERN", help="Files to pack that would be left out. Repeatable."),
    ] = None,
    install_requirements: Annotated[
        bool,
        typer.Option("--install-requirements", help="Have TorchServe pip install them at start."),
    ] = False,
    trial: Annotated[bool, typer.Option(help="Load the archive and run its examples.")] = True,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the archive if it exists.")
    ] = False,
) -> None:
    """Make an archive that runs on TorchServe, KServe and Multi Model Server."""
    import shlex
    from dataclasses import replace

    from surehand.packaging import packing
    from surehand.repository.sources import open_source

    for_mms = server is PackedFor.mms if server else None
    order = packing.PackOptions(
        name, out, version, force, trial, install_requirements, keep or (), profile, for_mms
    )
    order.check()
    with _scratch() as scratch:
        opened = open_source(source, model_dir, config, assignments or [], Path(scratch).resolve())
        opened.refuse_classic("pack", "It needs no packing: give it to `surehand serve`")
        opened.unpack()
        packed = packing.pack(
            replace(opened, config=opened.config.with_assignments(assignments or [])), order, say
        )
    archive, properties, store = (
        shlex.quote(str(path)) for path in (order.archive, order.properties, order.archive.parent)
    )
    if packed.registrations:
        properties = shlex.quote(str(packed.properties))  # An edited one may be TorchServe's.
        say(f"Wrote {archive} and {properties}. Serve them with:\n")
        say(f"  multi-model-server --start --mms-config {properties} --model-store {store}")
        for url in packed.registrations:
            say(f"  curl --retry 9 --retry-connrefused -X POST {shlex.quote(url)}")
        return
    say(f"Wrote {archive} and {properties}. Serve them with either of:\n")
    say(f"  surehand serve {archive}")
    say(f"  torchserve --start --foreground --ncs --ts-config {properties} --model-store {store}")


for _command in (config, check, manifest, tune):
    app.command()(_command)


def _scratch() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="surehand-", ignore_cleanup_errors=True)


def _fail(cause: str) -> None:
    if logs_json():
        logger.error("%s", cause)
    sys.exit(1 if logs_json() else f"error: {cause}")


def main() -> None:
    log_to_stderr()
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)  # So that clean-ups run.
    try:
        app(prog_name="surehand")
    except SetupError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename or 'The system says'}: {error.strerror or error}.")
