"""The HTTP server: uvicorn, with a limit on a request's head and fewer packets for a response."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from surehand.server.dialects import SPELLED_NAMES

MAX_HEAD_BYTES = 65_536
_SMALL_WRITE_BYTES = 4096
_KEEP_ALIVE_SECONDS = 65  # Longer than the 60 s after which most load balancers close first.


class HttpServer(uvicorn.Server):
    def __init__(self, application: ASGIApp) -> None:
        config = uvicorn.Config(
            application,
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command line, which must stop gRPC and the workers too."""
        yield


class _Connection(HttpToolsProtocol):
    """This class is internal to uvicorn, whose public API has no way to do these three things.

    It limits the size of a request's head, which uvicorn does only with its slower parser. It
    keeps the spelling of header names for classic handlers. And it coalesces small writes.
    """

    _head_bytes = 0
    """The bytes that have arrived since the last complete head or piece of a body."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.transport = _CoalescingTransport(transport)  # type: ignore[assignment]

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


class _CoalescingTransport:
    """Sends a response's head and body in one packet, which saves both ends a system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._call_soon = asyncio.get_running_loop().call_soon
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._held or len(data) > _SMALL_WRITE_BYTES:
            data, self._held = self._held + data, b""
            self._transport.write(data)
        else:
            self._held = data
            self._call_soon(self._flush)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._held and not self.is_closing():
            self.write(b"")
