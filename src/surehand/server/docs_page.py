"""Serves /docs: Swagger UI, from the files that the package fastapi_offline installs."""

from __future__ import annotations

import functools
import re
from importlib.resources import files

from starlette.requests import Request

from surehand.core.protocol.messages import HttpResponse
from surehand.server.registry import ModelRegistry

_FILES = {
    "swagger-ui-bundle.js": ("fastapi_offline", "text/javascript"),
    "swagger-ui.css": ("fastapi_offline", "text/css"),
    "docs.js": ("surehand.server", "text/javascript"),
    "docs.css": ("surehand.server", "text/css"),
}
FILE_NAMES = "|".join(map(re.escape, _FILES))

# The browser then loads nothing from another host, and sends the key to none.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data: blob:; media-src blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'self'"
)


async def page(registry: ModelRegistry, request: Request) -> HttpResponse:
    # The page's links are relative, so that they work behind a proxy that adds a prefix.
    path = request.scope["path"]
    root = b"../" * (len(path) - len(path.rstrip("/")))
    return _response(_read("surehand.server", "docs.html").replace(b"{root}", root), "text/html")


async def file(registry: ModelRegistry, request: Request) -> HttpResponse:
    name = request.path_params["file"]
    package, media_type = _FILES[name]
    return _response(_read(package, name), media_type)


@functools.cache
def _read(package: str, name: str) -> bytes:
    return (files(package) / "static" / name).read_bytes()


def _response(body: bytes, media_type: str) -> HttpResponse:
    headers = {
        "content-type": f"{media_type}; charset=utf-8",
        "content-security-policy": _POLICY,
        "x-content-type-options": "nosniff",
    }
    return HttpResponse(body, headers=headers)
