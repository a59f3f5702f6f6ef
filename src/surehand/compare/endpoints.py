"""A side that is a running server: telling its URL from a download's, and finding its model."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass, replace
from typing import Any

import httpx

from surehand.compare.answers import read_value
from surehand.compare.requests import Route
from surehand.compare.sides import Side, key_variable
from surehand.core.errors import SetupError
from surehand.repository.urls import redacted
from surehand.server.dialects import list_names

_NAME = "(?P<name>[^/:]+)"
_ROUTES = {
    rf"/(predictions|explanations)/{_NAME}(/.*)?": Route.PREDICTIONS,
    rf"/v1/models/{_NAME}:(predict|explain)": Route.V1,
    rf"/v2/models/{_NAME}(/versions/[^/]+)?/(infer|explain)": Route.V2,
    r":(predict|explain)": Route.V1,
    r"/(invocations|invoke|predict)": Route.PREDICTIONS,
}
_ARCHIVE_ENDINGS = (".mar", ".tar.gz", ".tgz", ".zip", ".py")
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0")
_tls_context = functools.cache(httpx.create_ssl_context)  # Reading the certificates is slow.


def endpoint_url(text: str) -> httpx.URL | None:
    """Return the URL of a server, or None for a SOURCE, such as the URL of an archive."""
    if re.fullmatch(r"[\w.-]+:\d+(/.*)?", text):
        raise SetupError(f"Start {redacted(text)} with http:// or https://.")
    if not text.strip().lower().startswith(("http://", "https://")):
        return None
    try:
        url = httpx.URL(text.strip())
    except (httpx.InvalidURL, ValueError):
        url = httpx.URL()
    if not url.host or (url.port or 0) not in range(65_536):
        # The text is not shown, since there is no telling which part of it is a password.
        raise SetupError("A URL's host or port is not valid. Percent-encode any password in it.")
    path = url.path.rstrip("/").lower()
    is_file = re.search(r"\.[a-z]\w*$", path) and not _match(url)
    return None if is_file or path.endswith(_ARCHIVE_ENDINGS) else url


def route_of(url: httpx.URL) -> Route | None:
    """The kind of route that a URL names. A base URL names none."""
    return found[0] if (found := _match(url)) else None


def explains(url: httpx.URL) -> bool:
    return bool(re.search(r"/explanations/|[/:]explain/?$", url.path))


def _match(url: httpx.URL) -> tuple[Route, re.Match[str]] | None:
    for pattern, route in _ROUTES.items():
        if match := re.search(f"{pattern}$", url.path.rstrip("/")):
            return route, match
    return None


def take_key(name: str) -> str:
    """Read a side's key and remove its variable, so that no worker of the other side gets it."""
    key = os.environ.pop(key_variable(name), "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise SetupError(f"{key_variable(name)} must be ASCII letters, digits and punctuation.")
    return key


def client_for(url: httpx.URL) -> httpx.AsyncClient:
    """It uses the environment's proxy, except for this machine. `Side` limits the time."""
    tls = _tls_context()
    direct = httpx.AsyncHTTPTransport(verify=tls) if _LOOPBACK.fullmatch(url.host) else None
    return httpx.AsyncClient(verify=tls, transport=direct, timeout=None)


@dataclass(frozen=True)
class Endpoint:
    side: Side
    """For a base URL, it lacks the model's path until `choose` adds that."""
    models: list[str] | None
    """The one that a full URL names, or those that the server lists, or None if it lists none."""

    @classmethod
    async def reach(cls, side: Side) -> Endpoint:
        """Fail now if the server is not there, and not after the other side has had its turn."""
        reply = await _base(side).at("/v1/models").send()
        if reply.status is None:
            raise side.failure("cannot be reached", reply)
        if found := _match(side.url):
            name = found[1].groupdict().get("name")
            return cls(side, [name] if name else None)
        if reply.status == 401:
            raise side.failure("refused to list its models", reply)
        listed = read_value(reply.body) if reply.is_ok else None
        names = listed.get("models") if isinstance(listed, dict) else None
        return cls(side, list(map(str, names)) if isinstance(names, list) else None)

    @property
    def model(self) -> str | None:
        return self.models[0] if self.models and len(self.models) == 1 else None

    def choose(self, wanted: str | None, others: str | None) -> Side:
        """Complete a base URL with `--model`, the server's one model, or the other side's."""
        side = self.side
        if route_of(side.url):
            return side
        base = _base(side)
        if self.models is None and base.url.path.strip("/") and not wanted:
            return side  # A gateway may have any path for a model.
        is_listed = self.models is None or others in self.models
        model = wanted or self.model or (others if is_listed else None)
        if model:
            name, _, version = model.partition("/")
            if version and side.route is not Route.PREDICTIONS:
                raise SetupError(f"To ask {side.name} for a version there, give its full URL.")
            path = side.route.value.format(model if version else name)
        elif self.models is None:
            path = "/invocations"  # TorchServe lists no models here, but this finds its only one.
        else:
            raise SetupError(
                f"{side.name} ({side.title}) serves {list_names(self.models) or 'no model'}. "
                "Choose one with --model, or give its full URL."
            )
        side = base.at(path)
        return replace(side, title=title_of(side.url))


async def serves_a_handler(side: Side) -> bool:
    """Only the built-in server publishes a schema, and only for a surehand `Handler`."""
    found = _match(side.url)
    if not found or not (name := found[1].groupdict().get("name")):
        return False
    reply = await _base(side).at(f"/v2/models/{name}").send()
    metadata: Any = read_value(reply.body) if reply.is_ok else None
    return isinstance(metadata, dict) and "schema" in metadata


def title_of(url: httpx.URL) -> str:
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))


def _base(side: Side) -> Side:
    path, found = side.url.path.rstrip("/"), _match(side.url)
    path = path[: found[1].start()] if found else path.removesuffix("/predictions")
    return replace(side, url=side.url.copy_with(path=path or "/"))
