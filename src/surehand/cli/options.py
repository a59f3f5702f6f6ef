"""The flags that several commands share."""

from typing import Annotated, Optional

import typer

from surehand.core.errors import SetupError, quote
from surehand.core.settings import check_settings

ModelDir = Annotated[
    Optional[str],
    typer.Option(
        help="The folder, Hugging Face id or URL that `load` gets. Default: the handler's folder."
    ),
]
Revision = Annotated[
    Optional[str],
    typer.Option(help="The branch, tag or commit of a Hugging Face id. Default: main."),
]
Assignments = Annotated[
    Optional[list[str]],
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A setting, or handler.KEY for an option. Repeatable."
    ),
]
Workers = Annotated[
    Optional[str], typer.Option(metavar="COUNT", help="Default: one, or one for each GPU.")
]
Untrusted = Annotated[
    bool,
    typer.Option("--untrusted", help="Run none of the folder's code, as for a Hugging Face id."),
]
Column = Annotated[
    Optional[str],
    typer.Option(help="The title or number of the samples' column that holds the texts."),
]


def parse_seconds(text: str, flag: str) -> float:
    try:
        return float(check_settings({"timeout": text}, flag)["timeout"])
    except SetupError:
        raise SetupError(
            f"{flag} takes a time such as 50ms, 30 or 2min, not {quote(text)}."
        ) from None


def parse_agreement(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = 0
    if not 1 < percent <= 100:
        raise SetupError(f"--agreement takes a percentage such as 99.5, not {quote(text)}.")
    return percent / 100
