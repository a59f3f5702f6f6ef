"""Finding the text in an item that is a record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from surehand.core.errors import InvalidInput, SetupError, quote

OPTION_TYPES: dict[str, type] = {"text_fields": list, "text_pair_fields": list}

_USUAL_PAIRS = (("text", "text_pair"), ("text_a", "text_b"))
_USUAL_NAMES = ("text", "main", "content", "body", "sentence")
_MOST_NAMES_SHOWN = 8


class RecordReader:
    """Gives one text, or a pair. It never chooses between two fields that could each be meant."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        for option in OPTION_TYPES.keys() & options.keys():
            if not options[option] or not all(isinstance(name, str) for name in options[option]):
                raise SetupError(f"handler: {option} must list one or more field names.")
        if "text_pair_fields" in options and "text_fields" not in options:
            raise SetupError("handler: text_pair_fields needs text_fields too.")
        self._named = [options[option] for option in OPTION_TYPES if option in options]

    def texts(self, record: Mapping[str, Any]) -> list[str]:
        groups = self._named or [[name] for name in _usual_fields(record)]
        return [" ".join(_field(record, name) for name in names) for names in groups]


def _usual_fields(record: Mapping[str, Any]) -> list[str]:
    for pair in _USUAL_PAIRS:
        if all(name in record for name in pair):
            return list(pair)
    names = [name for name in _USUAL_NAMES if name in record]
    names = names or (list(record) if len(record) == 1 else [])
    if len(names) == 1:
        return names
    shown = ", ".join(map(quote, list(record)[:_MOST_NAMES_SHOWN])) or "none"
    raise InvalidInput(
        f"cannot tell which field is the text (the record has {shown}). Send the text alone, "
        "or name its field in the text_fields option"
    )


def _field(record: Mapping[str, Any], name: str) -> str:
    if name not in record:
        raise InvalidInput(f"the key {quote(name)} is missing")
    value = record[name]
    if not isinstance(value, str):
        raise InvalidInput(f"the value of {quote(name)} must be text")
    return value
