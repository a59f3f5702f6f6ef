"""A request's HTTP headers or gRPC metadata, in the form that a handler gets."""

from __future__ import annotations

import base64
from collections.abc import Iterable


def join_headers(pairs: Iterable[tuple[str, str | bytes]]) -> dict[str, str]:
    """Put the names in lower case, and join a repeated one's values that are not empty.

    gRPC's binary metadata becomes base64, which is how it travels.
    """
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        text = base64.b64encode(value).decode() if isinstance(value, bytes) else value
        texts = values.setdefault(name.lower(), [])
        if text:
            texts.append(text)
    return {name: ("; " if name == "cookie" else ", ").join(each) for name, each in values.items()}
