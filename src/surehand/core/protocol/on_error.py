"""`"on_error": "item"`, with which a request's items fail one by one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from surehand.core.errors import InvalidInput, RequestError, quote
from surehand.core.protocol.long_json import dump_answers
from surehand.core.protocol.messages import HttpResponse, error_document
from surehand.core.schema.signature import Interface

_SPELLINGS = ("on_error", "on-error", "onerror")
_CHOICES = ("item", "request")
_ITS_PLACE = (
    'put "on_error" beside "instances" in a JSON body, on /predictions or the v1 route: '
    '{"instances": [...], "on_error": "item"}'
)


def is_key(key: str) -> bool:
    return key.lower() in _SPELLINGS


def _choice(value: Any) -> str | None:
    choice = value.strip().lower() if isinstance(value, str) else None
    return choice if choice in _CHOICES else None


def fails_items(envelope: Mapping[str, Any], interface: Interface) -> bool:
    keys = [key for key in envelope if is_key(key) and envelope[key] is not None]
    if not keys:
        return False
    if len(keys) > 1:
        raise InvalidInput('"on_error" is given twice. Leave one out')
    value = envelope[keys[0]]
    if choice := _choice(value):
        return choice == "item"
    got = f", not {quote(value)}" if isinstance(value, str) else ""
    has_its_own = keys[0] in interface.parameters
    advice = '. Put the handler\'s own "on_error" under "parameters"' if has_its_own else ""
    raise InvalidInput(f'"on_error" must be "item" or "request"{got}{advice}')


def check_not_among(
    values: Mapping[str, Any], interface: Interface | None = None, advice: str = _ITS_PLACE
) -> None:
    """Refuse it where it would have no effect. Pass `interface` if these are parameters.

    A handler may have a parameter of that name, or take it in `**kwargs` with values of its own.
    """
    for key, value in values.items():
        is_ours = interface is None or (key not in interface.parameters and _choice(value))
        if is_ours and value is not None and is_key(key):
            raise InvalidInput(advice)


def split_errors(answers: list[Any]) -> tuple[list[Any], list[dict[str, Any]]]:
    """Return the answers with None for each failure, and a description of each failure."""
    errors = [
        {"index": index, **error_document(answer)}
        for index, answer in enumerate(answers)
        if isinstance(answer, RequestError)
    ]
    return [None if isinstance(answer, RequestError) else answer for answer in answers], errors


def response_with_errors(answers: list[Any]) -> HttpResponse:
    kept, errors = split_errors(answers)
    return HttpResponse(
        b'{"predictions":%b,"errors":%b}' % (dump_answers(kept), dump_answers(errors))
    )
