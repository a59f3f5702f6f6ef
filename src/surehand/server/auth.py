"""The optional API key that callers must send."""

from __future__ import annotations

import hmac
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from surehand.core.errors import SetupError, Unauthorized

VARIABLE = "SUREHAND_API_KEY"
KEY_HEADERS = ("authorization", "x-api-key")


class ApiKey:
    def __init__(self, text: str) -> None:
        self._key = text.strip().encode(errors="replace")  # Secrets often end in a newline.
        if not re.fullmatch(rb"[!-~]+", self._key):
            raise SetupError(
                f"{VARIABLE} must be ASCII letters, digits and punctuation, and not be empty. "
                "To serve without a key, unset it."
            )

    def check(self, headers: Mapping[str, str]) -> None:
        scheme, _, token = headers.get("authorization", "").strip().partition(" ")
        offers = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for offer in offers:
            if hmac.compare_digest(offer.strip().encode(errors="replace"), self._key):
                return
        problem = "the API key is wrong" if any(offers) else "this server needs an API key"
        raise Unauthorized(f'{problem}. Send it as "Authorization: Bearer KEY"')

    def redact(self, headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        """Blank the key, because a classic handler is given every header and may log them."""
        return [
            (
                name,
                b"" if name in (b"authorization", b"x-api-key") and self._key in value else value,
            )
            for name, value in headers
        ]

    def remove_from(self, metadata: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
        key = self._key.decode()
        return [
            (name, text) for name, text in metadata if not (name in KEY_HEADERS and key in text)
        ]


def take_from_environment() -> ApiKey | None:
    """Read the key and remove its variable, so that no worker inherits it."""
    return ApiKey(os.environ.pop(VARIABLE)) if VARIABLE in os.environ else None
