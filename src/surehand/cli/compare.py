"""`surehand compare`."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Optional

import typer

from surehand.cli.options import (
    Assignments,
    Column,
    ModelDir,
    Revision,
    Untrusted,
    parse_agreement,
    parse_seconds,
)
from surehand.cli.serve import overrides_from
from surehand.core.errors import SetupError, quote
from surehand.core.scratch import scratch_folder

if TYPE_CHECKING:
    from surehand.repository.model_repository import RepositoryOptions

DISAGREES, COULD_NOT_COMPARE = 1, 2


class _SourceFlags(NamedTuple):
    """Each field is named after its flag."""

    set: list[str]
    config: Optional[Path]
    model_dir: Optional[str]
    revision: Optional[str]

    def overridden_by(self, own: "_SourceFlags") -> "_SourceFlags":
        config, model_dir = own.config or self.config, own.model_dir or self.model_dir
        return _SourceFlags(self.set + own.set, config, model_dir, own.revision or self.revision)


def _for_new(flag: str, metavar: str) -> Any:
    return typer.Option(f"--new-{flag}", metavar=metavar, help=f"Like --{flag}, for NEW alone.")


def compare(
    old: Annotated[str, typer.Argument(help="The URL of a server or its model, or a SOURCE.")],
    new: Annotated[str, typer.Argument(help="The same, for what is to replace it.")],
    samples: Annotated[
        Path,
        typer.Option(help="A text on each line, CSV, TSV, JSON Lines, or a folder of bodies."),
    ],
    agreement: Annotated[
        str, typer.Option(metavar="PERCENT", help="How many of the samples must agree.")
    ] = "99.5",
    column: Column = None,
    model: Annotated[
        Optional[str],
        typer.Option(metavar="NAME", help="The model, if a server or store has several."),
    ] = None,
    content_type: Annotated[
        Optional[str], typer.Option(metavar="TYPE", help="Default: each sample's own type.")
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="SECONDS", help="For each answer.")] = "120",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    assignments: Assignments = None,
    config: Annotated[
        Optional[Path],
        typer.Option(help="A model-config.yaml or config.properties. Default: the one beside it."),
    ] = None,
    model_dir: ModelDir = None,
    revision: Revision = None,
    untrusted: Untrusted = False,
    new_assignments: Annotated[Optional[list[str]], _for_new("set", "KEY=VALUE")] = None,
    new_config: Annotated[Optional[Path], _for_new("config", "PATH")] = None,
    new_model_dir: Annotated[Optional[str], _for_new("model-dir", "TEXT")] = None,
    new_revision: Annotated[Optional[str], _for_new("revision", "TEXT")] = None,
) -> None:
    """Send the same samples to two models, and compare the answers.

    It exits with 0 if they agree, 1 if they do not, and 2 if it could not compare them.
    A server's key goes in SUREHAND_OLD_API_KEY or SUREHAND_NEW_API_KEY.
    """
    from surehand.compare import report, run
    from surehand.compare.endpoints import endpoint_url, take_key
    from surehand.compare.requests import read_inputs
    from surehand.compare.sources import Source
    from surehand.server import auth

    keys = {name: take_key(name) for name in ("OLD", "NEW")}
    os.environ.pop(auth.VARIABLE, None)  # There is no telling which side it belongs to.
    wanted = parse_agreement(agreement)
    if content_type and not re.fullmatch(r"[!-~]+/[!-~][ -~]*", content_type):
        raise SetupError(f"--content-type takes a type like text/csv, not {quote(content_type)}.")
    options = run.CompareOptions(parse_seconds(timeout, "--timeout"), model, content_type)
    texts = {"OLD": old, "NEW": new}
    urls = {name: endpoint_url(text) for name, text in texts.items()}
    sources = _source_options(
        {name: text for name, text in texts.items() if not urls[name]},
        _SourceFlags(assignments or [], config, model_dir, revision),
        _SourceFlags(new_assignments or [], new_config, new_model_dir, new_revision),
        untrusted,
    )
    inputs = read_inputs(samples, column)
    with scratch_folder() as scratch, _output_to_stderr():
        sides = [
            run.Server(name, url, keys[name]) if url else Source.open(name, sources[name], scratch)
            for name, url in urls.items()
        ]
        comparison = run.compare(sides, inputs, options)
    print((report.as_json if as_json else report.as_text)(comparison, wanted))
    if not comparison.agreement.reaches(wanted):
        raise typer.Exit(DISAGREES)


def _source_options(
    texts: dict[str, str], shared: _SourceFlags, for_new: _SourceFlags, untrusted: bool
) -> dict[str, "RepositoryOptions"]:
    """Give each side that is a SOURCE its flags. A flag that no side can take is an error."""
    from surehand.repository.hub import could_be_id
    from surehand.repository.model_repository import RepositoryOptions

    for field, value, new_value in zip(_SourceFlags._fields, shared, for_new):
        flag = field.replace("_", "-")
        if value and not texts:
            raise SetupError(f"--{flag} is for a SOURCE, and both sides are servers.")
        if new_value and "NEW" not in texts:
            raise SetupError(f"--new-{flag} is for a SOURCE, and NEW is a server.")
    # --model-dir and --revision pass over a side that cannot take them, if the other can.
    handlers = [name for name, text in texts.items() if _is_handler_file(text)] or list(texts)
    folders = dict.fromkeys(handlers, shared.model_dir)
    ids = [name for name, text in texts.items() if could_be_id(folders.get(name) or text)]
    revisions = dict.fromkeys(ids or texts, shared.revision)
    options = {}
    for name, text in texts.items():
        flags = shared._replace(model_dir=folders.get(name), revision=revisions.get(name))
        flags = flags.overridden_by(for_new) if name == "NEW" else flags
        options[name] = RepositoryOptions(
            text,
            model_dir=flags.model_dir,
            config_file=flags.config,
            overrides=overrides_from({}, flags.set),
            assignments=flags.set,
            revision=flags.revision,
            untrusted=untrusted,
        )
    return options


def _is_handler_file(text: str) -> bool:
    return bool(re.search(r"\.py(:\w+)?$", text)) or Path(text, "handler.py").is_file()


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Workers inherit standard output, and what a handler prints must not get into the report."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
