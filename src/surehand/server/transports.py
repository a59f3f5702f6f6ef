"""What the HTTP server puts between uvicorn and a TCP transport."""

from __future__ import annotations

import asyncio
import ssl
from contextlib import suppress
from typing import Any

_SMALL_WRITE_BYTES = 4096
_RECORD_BYTES = 16_384
_NOT_ENCRYPTED = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    b"This port uses TLS. Start the URL with https://\n"
)


class CoalescingTransport:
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


class TlsTransport:
    """Encrypts what is written to a TCP transport, and decrypts what it has received.

    The event loop's own TLS hides a connection until its handshake is done, so no limit would
    count it. It also waits 30 seconds for an idle caller to confirm a close, which delays a stop.
    """

    def __init__(self, transport: asyncio.Transport, context: ssl.SSLContext) -> None:
        self._transport = transport
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def decrypt(self, data: bytes) -> bytes:
        """Reading also advances the handshake."""
        self._incoming.write(data)
        pieces = []
        try:
            while piece := self._tls.read(_RECORD_BYTES):
                pieces.append(piece)
        except ssl.SSLWantReadError:
            self._send()
            return b"".join(pieces)
        except ssl.SSLError as error:
            if error.reason == "HTTP_REQUEST":
                self._transport.write(_NOT_ENCRYPTED)
        self.close()
        return b""

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._tls.write(data)
            self._send()

    def close(self) -> None:
        with suppress(ssl.SSLError):  # It raises unless the caller has closed too.
            self._tls.unwrap()
        self._send()
        self._transport.close()

    def _send(self) -> None:
        if self._outgoing.pending and not self._transport.is_closing():
            self._transport.write(self._outgoing.read())
