"""The HTTP server: uvicorn, with limits on what a connection can hold, and for how long."""

from __future__ import annotations

import ssl
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from surehand.server.dialects import SPELLED_NAMES
from surehand.server.transports import CoalescingTransport, TlsTransport

MAX_HEAD_BYTES = 65_536
IDLE_SECONDS = 65  # Longer than the 60 s after which most load balancers close first.
_PARSE_BYTES = 16_384  # The parser cannot be paused, so it is given this much at a time.


class _State(ServerState):
    """Shared by all connections. Each dict maps one to when its wait began, oldest first."""

    def __init__(self, max_connections: int, tls: ssl.SSLContext | None) -> None:
        super().__init__()
        self.max_connections = max_connections
        self.tls = tls
        self.idle: OrderedDict[_Connection, float] = OrderedDict()
        """Those with no open request. A TLS handshake or part of a head does not open one."""
        self.unread: OrderedDict[_Connection, float] = OrderedDict()
        """Those that cannot send more until the caller reads."""


class HttpServer(uvicorn.Server):
    server_state: _State

    def __init__(
        self,
        application: ASGIApp,
        max_connections: int,
        timeout: Callable[[], float],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`timeout` returns the seconds for which a caller may leave a response unread."""
        config = uvicorn.Config(
            application,
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)
        self.server_state = _State(max_connections, tls)
        self._timeout = timeout

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second. A timer for each request would cost more."""
        state, now = self.server_state, time.monotonic()
        for waiting, seconds in ((state.idle, IDLE_SECONDS), (state.unread, self._timeout())):
            while waiting and now - next(iter(waiting.values())) > seconds:
                waiting.popitem(last=False)[0].transport.abort()
        return await super().on_tick(counter)

    def abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the command line, which must stop gRPC and the workers too."""
        yield


class _Flow(FlowControl):
    """Keeps reading paused while pipelined requests wait.

    uvicorn would resume whenever a request asks for its body, even one that has arrived in full.
    """

    unparsed = b""
    """What has arrived behind a pipelined request that is waiting for its turn."""

    def resume_reading(self) -> None:
        if self.read_paused and not self.unparsed:
            super().resume_reading()


class _Connection(HttpToolsProtocol):
    """This class is internal to uvicorn, whose public API has no way to do these things.

    It limits a request's head, pipelined requests and idle connections. It keeps the spelling of
    header names for classic handlers. And it coalesces small writes.
    """

    flow: _Flow
    server_state: _State
    _tls: TlsTransport | None = None
    _head_bytes = 0
    """The bytes that have arrived since the last complete head or piece of a body."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.flow = _Flow(transport)
        state = self.server_state
        if state.tls:
            transport = self._tls = TlsTransport(transport, state.tls)
            self.scheme = "https"
        self.transport = CoalescingTransport(transport)  # type: ignore[assignment]
        self._open_requests: deque[RequestResponseCycle] = deque()
        if state.idle and len(state.connections) > state.max_connections:
            state.idle.popitem(last=False)[0].transport.abort()
        state.idle[self] = time.monotonic()

    def connection_lost(self, exc: Exception | None) -> None:
        for request in self._open_requests:  # uvicorn tells only the last of them.
            request.disconnected = True
            request.message_event.set()
        self._open_requests.clear()
        self.server_state.idle.pop(self, None)
        self.server_state.unread.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._parse(self._tls.decrypt(data) if self._tls else data)

    def _parse(self, data: bytes) -> None:
        start = 0
        while start < len(data) and not self.transport.is_closing():
            if self.pipeline:
                self.flow.unparsed += data[start:]
                self.flow.pause_reading()
                return
            piece = data[start : start + min(_PARSE_BYTES, MAX_HEAD_BYTES - self._head_bytes)]
            start += len(piece)
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The URL and headers are over {MAX_HEAD_BYTES:,} bytes.")

    def send_400_response(self, msg: str) -> None:
        if self._open_requests and self._open_requests[0].response_started:
            self.transport.abort()  # The caller would take the 400 for part of that response.
        else:
            super().send_400_response(msg)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._spelled_names: list[bytes] = []
        self.scope[SPELLED_NAMES] = self._spelled_names  # type: ignore[literal-required]

    def on_header(self, name: bytes, value: bytes) -> None:
        self._spelled_names.append(name)
        HttpToolsProtocol.on_header(self, name, value)  # Quicker than `super()`, for each header.

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()
        self._open_requests.append(self.cycle)
        self.server_state.idle.pop(self, None)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._open_requests.popleft()
        if not self._open_requests:
            self.server_state.idle[self] = time.monotonic()
        super().on_response_complete()
        if self.flow.unparsed and not self.pipeline:
            data, self.flow.unparsed = self.flow.unparsed, b""
            self.flow.resume_reading()
            self._parse(data)

    def pause_writing(self) -> None:
        self.server_state.unread[self] = time.monotonic()
        super().pause_writing()

    def resume_writing(self) -> None:
        if not self.transport.is_closing():  # Closing waits until the last byte has been read.
            self.server_state.unread.pop(self, None)
        super().resume_writing()
