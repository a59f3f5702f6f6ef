"""One HTTP connection: what uvicorn's own protocol leaves unbounded, forgets or does slowly."""

from __future__ import annotations

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from surehand.server.asgi import SPELLED_NAMES

MAX_HEAD_BYTES = 65_536
_SHORT_BYTES = 4096


class Connection(HttpToolsProtocol):
    _head_bytes = 0
    """Those of the reads in a row that brought neither the end of a head nor any body."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.transport = _Pairing(transport)  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The URL and headers are over {MAX_HEAD_BYTES:,} bytes.")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.scope.setdefault(SPELLED_NAMES, []).append(name)  # type: ignore[misc]
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)


class _Pairing:
    """A transport that sends a head with its body. Each packet costs both ends a system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._soon = asyncio.get_running_loop().call_soon
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._held or len(data) > _SHORT_BYTES:
            data, self._held = self._held + data, b""
            self._transport.write(data)
        else:
            self._held = data
            self._soon(self._flush)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._held and not self.is_closing():
            self.write(b"")
