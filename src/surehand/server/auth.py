"""The optional API key that callers must send."""

from __future__ import annotations

import hmac
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, AnyStr

from surehand.core.errors import SetupError, Unauthorized

VARIABLE = "SUREHAND_API_KEY"
_KEY_HEADERS = ("authorization", "x-api-key")


class ApiKey:
    def __init__(self, text: str) -> None:
        self._key = text.strip().encode(errors="replace")  # Secrets often end in a newline.
        if not re.fullmatch(rb"[!-~]+", self._key):
            raise SetupError(
                f"{VARIABLE} must be ASCII letters, digits and punctuation, and not be empty. "
                "To serve without a key, unset it."
            )
        # ASGI's headers are bytes, and gRPC's are text.
        self._key_by_header: dict[str | bytes, Any] = {}
        for name in _KEY_HEADERS:
            self._key_by_header |= {name.encode(): self._key, name: self._key.decode()}

    def check(self, headers: Mapping[str, str]) -> None:
        scheme, _, token = headers.get("authorization", "").strip().partition(" ")
        offers = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for offer in offers:
            if hmac.compare_digest(offer.strip().encode(errors="replace"), self._key):
                return
        problem = "the API key is wrong" if any(offers) else "this server needs an API key"
        raise Unauthorized(f'{problem}. Send it as "Authorization: Bearer KEY"')

    def redact(self, headers: Iterable[tuple[AnyStr, AnyStr]]) -> list[tuple[AnyStr, AnyStr]]:
        """Blank each header that holds the key, because a handler may log its headers.

        The names stay, as a classic handler is given every header that was sent.
        """
        keys = self._key_by_header
        return [
            (name, value[:0] if name in keys and keys[name] in value else value)
            for name, value in headers
        ]


def drop_redacted(headers: dict[str, str]) -> dict[str, str]:
    """Remove, in place, the headers that `ApiKey.redact` has blanked."""
    for name in _KEY_HEADERS:
        if headers.get(name) == "":
            del headers[name]
    return headers


def take_from_environment() -> ApiKey | None:
    """Read the key and remove its variable, so that no worker inherits it."""
    return ApiKey(os.environ.pop(VARIABLE)) if VARIABLE in os.environ else None
