"""Reading the parameters of a management call, from its query or its JSON body."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from starlette.requests import Request

from surehand.classic.requests import query_fields
from surehand.core.errors import TooLarge, quote
from surehand.repository.registering import RegisterRequest
from surehand.server.management.api import refusal

MAX_BODY_BYTES = 65_536
_TEXTS = ("url", "model_name", "handler", "runtime")


def query_of(request: Request) -> dict[str, str]:
    """Of a repeated parameter, TorchServe takes the first."""
    return dict(reversed(query_fields(request.scope["query_string"])))


def integer(text: str | None, default: int) -> int:
    """TorchServe takes the default in place of anything that is not a Java int."""
    is_number = text and re.fullmatch(r"[+-]?[0-9]{1,10}", text)
    return int(text) if text and is_number and -(2**31) <= int(text) < 2**31 else default


async def register_request(request: Request) -> RegisterRequest:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > MAX_BODY_BYTES:
            raise TooLarge(f"the body is over {MAX_BODY_BYTES:,} bytes")
    return parse_register_request(query_of(request), body)


def parse_register_request(query: Mapping[str, str], body: bytes) -> RegisterRequest:
    """Read the query and the body, which wins. TorchServe reads only one of the two."""
    given = {**query, **_from_json(body)}
    values: dict[str, Any] = {}
    for field in fields(RegisterRequest):
        if (text := given.get(field.name)) is None:
            continue
        if field.name in _TEXTS:
            values[field.name] = text
        elif field.name == "synchronous":
            values[field.name] = text.lower() == "true"
        elif (number := integer(text, -1)) != -1:
            values[field.name] = number
    return RegisterRequest(**values)


def _from_json(body: bytes) -> dict[str, str]:
    if not body.strip():
        return {}
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise refusal(400, 'The body must be a JSON object, such as {"url": "model.mar"}.')
    known = {field.name for field in fields(RegisterRequest)}
    values = {name: value for name, value in document.items() if name in known}
    for name, value in values.items():
        if isinstance(value, (dict, list)):
            raise refusal(400, f"{name} must be a text or a number, not {quote(value)}.")
    return {name: str(value) for name, value in values.items() if value is not None}
