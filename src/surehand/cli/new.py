"""`surehand new`."""

import keyword
import re
import shlex
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from surehand.cli.console import echo
from surehand.core.errors import SetupError
from surehand.torchserve_files.writing import locked, write_atomically

_TEMPLATES = Path(__file__).with_name("template")
_TAKEN_NAMES = ("Handler", "InvalidInput", "Path", "Client", "RequestError")


def new(name: Annotated[Path, typer.Argument(help="The folder to make.")]) -> None:
    """Start a handler, with its config and a passing test."""
    from surehand.repository.sources import check_name

    _write_project(name, check_name(name.resolve().name))


def _write_project(folder: Path, name: str) -> None:
    texts = {
        template.stem: Template(template.read_text()).substitute(class_name=_class_name(name))
        for template in sorted(_TEMPLATES.glob("*.txt"))
    }
    with locked(folder):
        for file_name in texts:
            if (folder / file_name).exists():
                raise SetupError(f"{folder / file_name} exists. Choose another name.")
        for file_name, text in texts.items():
            write_atomically(folder / file_name, text.encode())
    handler = shlex.quote(str(folder / "handler.py"))
    echo(f"Wrote {', '.join(texts)} in {folder}. Next:\n")
    echo(f"  pytest {shlex.quote(str(folder))}")
    echo(f"  surehand serve {handler}")
    echo(f"  surehand pack {handler} --name {name} --out dist")


def _class_name(name: str) -> str:
    joined = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", name))
    is_usable = joined.isidentifier() and not keyword.iskeyword(joined)
    # pytest would try to collect a class whose name starts with Test.
    is_free = joined not in _TAKEN_NAMES and not joined.startswith("Test")
    return joined if is_usable and is_free else f"My{joined}"
