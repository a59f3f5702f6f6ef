"""`surehand pack`."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Optional

import typer

from surehand.cli.console import echo
from surehand.cli.options import Assignments, ModelDir, Revision
from surehand.core.scratch import scratch_folder
from surehand.torchserve_files.generator.profiles import Profile


class PackedFor(str, Enum):
    kserve = "kserve"
    torchserve = "torchserve"
    mms = "mms"


def pack(
    source: Annotated[
        str, typer.Argument(help="A handler file, model folder, Hugging Face id or URL.")
    ],
    name: Annotated[str, typer.Option(help="The model's name in URLs.")],
    out: Annotated[
        Path, typer.Option(help="Gets model-store/NAME.mar and config/config.properties.")
    ],
    model_dir: ModelDir = None,
    revision: Revision = None,
    version: Annotated[
        str, typer.Option(help="Another version goes beside it, as NAME-VERSION.mar.")
    ] = "1.0",
    config: Annotated[
        Optional[Path],
        typer.Option(help="A model-config.yaml. Default: the one beside the handler."),
    ] = None,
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
    """Make an archive for the built-in server, TorchServe, KServe and Multi Model Server."""
    import shlex
    from dataclasses import replace

    from surehand.packaging.pack import PackOptions, pack_model
    from surehand.repository.sources import open_source

    for_mms = server is PackedFor.mms if server else None
    options = PackOptions(
        name, out, version, force, trial, install_requirements, keep or (), profile, for_mms
    )
    options.check()
    with scratch_folder() as scratch:
        opened = open_source(source, model_dir, config, assignments or [], scratch, revision)
        opened.refuse_classic("pack", "It needs no packing: give it to `surehand serve`")
        opened.unpack()
        packed = pack_model(
            replace(opened, config=opened.config.with_assignments(assignments or [])), options, echo
        )
    archive, properties, store = (
        shlex.quote(str(path))
        for path in (packed.archive, options.properties, packed.archive.parent)
    )
    if packed.registrations:
        properties = shlex.quote(str(packed.properties))  # The edited one may be for TorchServe.
        echo(f"Wrote {archive} and {properties}. Serve them with:\n")
        echo(f"  multi-model-server --start --mms-config {properties} --model-store {store}")
        for url in packed.registrations:
            echo(f"  curl --retry 9 --retry-connrefused -X POST {shlex.quote(url)}")
        return
    echo(f"Wrote {archive} and {properties}. Serve them with either of:\n")
    echo(f"  surehand serve {archive}")
    echo(f"  torchserve --start --foreground --ncs --ts-config {properties} --model-store {store}")
