"""What a hook can learn about the request that an item came in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping


class Request:
    """surehand supplies this to a hook's argument that is annotated `Request`."""

    __slots__ = ("headers", "id")

    def __init__(self, id: str = "", headers: Mapping[str, str] | None = None) -> None:
        self.id = id
        """The id in the log and in the response's `x-request-id`. It is empty during warm-up."""
        self.headers: Mapping[str, str] = _Headers(headers or {})
        """The HTTP headers or gRPC metadata, by name in any letter case."""

    def __repr__(self) -> str:
        return f"Request(id={self.id!r})"  # The headers may hold secrets.


class _Headers(Mapping[str, str]):
    def __init__(self, headers: Mapping[str, str]) -> None:
        self._values = {name.lower(): value for name, value in headers.items()}

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)
