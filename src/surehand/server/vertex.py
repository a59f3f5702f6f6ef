"""The two routes that Vertex AI names in a container's environment."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

_NAMES_A_MODEL = re.compile(r"/(?:predictions|v[12]/models)/([^/:]+)")
_NEVER = "(?!)"


def predict_route() -> str:
    return _pattern("AIP_PREDICT_ROUTE")


def health_route() -> str:
    return _pattern("AIP_HEALTH_ROUTE")


def is_own_route(path: str, models: Collection[str]) -> bool:
    """Whether the predict route is one that the server has anyway, such as /predictions/NAME."""
    named = _NAMES_A_MODEL.match(path)
    return named is not None and named[1] in models


def _pattern(variable: str) -> str:
    """The variable's path, in the form that a `Route` takes."""
    if not (path := os.environ.get(variable, "").strip()):
        return _NEVER
    escaped = re.escape(f"/{path.lstrip('/')}".rstrip("/"))
    return escaped.replace("{", "{{").replace("}", "}}")
