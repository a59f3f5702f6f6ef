"""The flags that several commands share."""

from typing import Annotated, Optional

import typer

ModelDir = Annotated[
    Optional[str],
    typer.Option(
        help="The folder or Hugging Face id that `load` gets. Default: the handler's folder."
    ),
]
Assignments = Annotated[
    Optional[list[str]],
    typer.Option(
        "--set", metavar="KEY=VALUE", help="A setting, or handler.KEY for an option. Repeatable."
    ),
]
