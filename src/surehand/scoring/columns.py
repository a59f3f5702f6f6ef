"""Finding an input's columns by their titles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from surehand.core.errors import SetupError, quote
from surehand.scoring.delimited import DelimitedInput
from surehand.scoring.inputs import JsonLinesInput
from surehand.scoring.rows import USUAL_TITLES, Input, normalize_title

_MAX_TITLES_SHOWN = 12


class Column(NamedTuple):
    at: int
    """Its index among the input's titles."""
    key: str
    """Its key in an item that is an object."""
    is_renamed: bool = False


def find_columns(source: Input, names: Sequence[str]) -> list[Column]:
    """Find each --column, which is a title, or KEY=TITLE to give it another key."""
    if names and not (source.is_table or isinstance(source, JsonLinesInput)):
        raise SetupError(f"{source.path} has no columns. Leave out --column.")
    columns = []
    for name in names if source.titles else ():
        key, equals, title = name.partition("=")
        if (at := _find(source, name)) is not None:
            columns.append(Column(at, name.strip()))
        elif equals and (at := _find(source, title)) is not None:
            columns.append(Column(at, key.strip(), True))
        else:
            hint = "For several, repeat --column. " if "," in name else ""
            raise SetupError(
                f"{source.path} has no column {quote(name)}. {hint}{list_titles(source)}"
            )
    if len({each.key for each in columns}) < len(columns):
        raise SetupError("A --column is given twice. Leave one out.")
    return columns


def column_of_texts(source: Input, titles: Sequence[str]) -> list[Column]:
    """Return the column titled "text", or else the only one with another usual title, if any."""
    usual = [each for each in titles if normalize_title(each) in USUAL_TITLES]
    texts = [each for each in usual if normalize_title(each) == "text"] or usual
    return find_columns(source, texts) if len(texts) == 1 else []


def _find(source: Input, name: str) -> int | None:
    for clean in (lambda title: title, normalize_title):
        found = [at for at, title in enumerate(source.titles) if clean(title) == clean(name)]
        if len(found) > 1:
            raise SetupError(
                f"{source.path} has {len(found)} columns titled {quote(name)}. Rename all but one."
            )
        if found:
            return found[0]
    return None


def list_titles(source: Input) -> str:
    titles = source.keys if isinstance(source, JsonLinesInput) else source.titles
    shown = ", ".join(map(quote, titles[:_MAX_TITLES_SHOWN]))
    text = f"Its columns are {shown}{', ...' if titles[_MAX_TITLES_SHOWN:] else ''}."
    if isinstance(source, DelimitedInput) and source.has_header:
        return (
            f"{text} The first row must hold the titles, so remove any lines above them. If there "
            "are none, add --no-header, which numbers the columns from 1."
        )
    return text
