"""The flags that several commands share."""

from typing import Annotated, Optional

import typer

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
