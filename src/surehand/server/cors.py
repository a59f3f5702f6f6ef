"""CORS, which lets web pages from other origins call the server."""

from __future__ import annotations

import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp

from surehand.core.errors import SetupError, quote
from surehand.core.logs import logger
from surehand.core.telemetry import ID_HEADER

_ORIGIN = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[a-z0-9_.-]+|\[[0-9a-f:]+\])"
    r"(:(?P<port>[0-9]{1,5}))?(?P<path>[/?#][^\s,]*)?"
)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_MAX_LOGGED_ORIGINS = 10


def parse_origin(text: str) -> str:
    """Spell an origin as a browser does, since the two are compared letter by letter."""
    written = text.strip().lower()
    if written == "*":
        return written
    match = _ORIGIN.fullmatch(written)
    if not match or int(match["port"] or 0) > 65535:
        raise SetupError(f"--cors-origin {quote(text)} is not an origin. {_cure(written)}")
    origin = f"{match['scheme']}://{match['host']}"
    if match["port"] and int(match["port"]) != _DEFAULT_PORTS.get(match["scheme"]):
        origin += f":{int(match['port'])}"
    if match["path"] not in (None, "/"):
        raise SetupError(
            f"--cors-origin {quote(text)} has a path, but CORS can only allow a whole site. "
            f"Give {origin}."
        )
    return origin


def _cure(written: str) -> str:
    if re.search(r"[\s,]", written):
        return "Repeat the flag for each origin."
    if "*" in written:
        return "Repeat the flag for each origin, or give '*' alone to allow all."
    if not written.isascii():
        return "Write the name in its ASCII form, which has xn-- in it."
    return "Write the scheme, the host and any port, as in https://app.example.com:8443."


class _Cors(CORSMiddleware):
    """Logs the first origins that it refuses, since a browser tells the page nothing of why."""

    _logged: frozenset[str] = frozenset()

    def preflight_response(self, request_headers: Headers) -> Response:
        origin = request_headers["origin"]
        is_new = origin not in self._logged and len(self._logged) < _MAX_LOGGED_ORIGINS
        if is_new and not self.is_allowed_origin(origin):
            self._logged |= {origin}
            logger.warning("Refused a page from %s, which no --cors-origin names.", quote(origin))
        return super().preflight_response(request_headers)


def with_cors(application: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return application
    return _Cors(
        application,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],  # A handler may read any header, and set any.
        expose_headers=[ID_HEADER, "server-timing", "*"],
    )
