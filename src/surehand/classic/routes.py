"""TorchServe's inference routes: which model a path asks for, and what the handler is told."""

from __future__ import annotations

import functools
from typing import NamedTuple


class Target(NamedTuple):
    name: str | None
    """None if the query string must say."""
    version: str | None = None
    explains: bool | None = None
    """None on the older routes, which also make fields of the query string."""
    url_path: str | None = None
    is_v2: bool = False

    def headers(self) -> dict[str, str]:
        """Those that TorchServe adds."""
        told = {"url_path": self.url_path, "explain": self.explains}
        return {name: str(value) for name, value in told.items() if value is not None}


@functools.lru_cache(maxsize=64)
def target_of(path: str) -> Target | None:
    first, *rest = path.rstrip("/").split("/")[1:] or [""]
    if first in ("predictions", "explanations"):
        if not rest:
            return None
        version = rest[1] if len(rest) > 1 else None
        return Target(rest[0], version, first == "explanations", "/".join(rest[2:]))
    if first == "invocations":
        return None if rest else Target(None)
    if first == "models":
        return Target(rest[0]) if rest[1:] == ["invoke"] else None
    if rest[-1:] == ["predict"] and len(rest) <= 2:
        return Target(first, rest[0] if len(rest) == 2 else None)
    if first == "v1" and len(rest) == 2 and rest[0] == "models":
        if ":predict" in rest[1] or ":explain" in rest[1]:
            return Target(rest[1].partition(":")[0], None, ":predict" not in rest[1])
    elif first == "v2" and rest[:1] == ["models"] and rest[2:] in (["infer"], ["explain"]):
        return Target(rest[1].partition(":")[0], None, rest[2] == "explain", is_v2=True)
    return None
