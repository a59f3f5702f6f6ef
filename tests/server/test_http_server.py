"""What one HTTP connection may hold, on real sockets, in front of a small application.

Each test runs with and without TLS.
"""

import asyncio
import re
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from support.certificates import write_certificates
from support.servers import wait_for
from surehand.core.protocol.messages import HttpResponse
from surehand.server import http_server
from surehand.server.endpoint import send_response
from surehand.server.tls import load_certificate

GET = b"GET / HTTP/1.1\r\n\r\n"


def post(body, path=b"/"):
    return b"POST %s HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (path, len(body), body)


@pytest.fixture(scope="module", params=["plain", "tls"])
def server(request, tmp_path_factory):
    events, tls = [], None
    if request.param == "tls":
        files = write_certificates(tmp_path_factory.mktemp("tls"))
        tls = load_certificate(files.chain, files.key).context
        client = ssl.create_default_context(cafile=files.root)

    def open_connection():
        connection = socket.create_connection(listener.getsockname(), 10)
        return client.wrap_socket(connection, server_hostname="localhost") if tls else connection

    async def application(scope, receive, send):
        body, more = b"", scope["path"] != "/refuse"
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        if scope["path"] == "/wait":
            events.append("waiting")
            events.append((await receive())["type"])
        await asyncio.sleep(float(scope["query_string"] or 0))
        answer = bytes(30_000_000) if scope["path"] == "/huge" else b"<%d>" % len(body)
        await send_response(HttpResponse(answer), send, {})

    http = http_server.HttpServer(application, 100, lambda: 0.3, tls)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: uvloop.run(http.serve([listener])))
        thread.start()
        yield SimpleNamespace(
            address=listener.getsockname(),
            open=open_connection,
            events=events,
            held=http.server_state.connections,
        )
        http.should_exit = http.force_exit = True
        thread.join()


@pytest.fixture
def connect(server):
    with ExitStack() as stack:

        def connect(data):
            connection = stack.enter_context(server.open())
            connection.sendall(data)
            return connection

        yield connect
    wait_for(lambda: not server.held, "the connections to close", 10)


def read_all(connection):
    received = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(1 << 16):
            received += piece
    return received


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([0, 1, 900, 16_300, 70_000]), max_size=30), st.integers(500, 300_000)
)
def test_pipelined_requests_are_all_answered_in_order(server, sizes, packet):
    data = b"".join(post(bytes(size)) for size in sizes)
    data += b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n"
    with server.open() as connection:
        for start in range(0, len(data), packet):
            connection.sendall(data[start : start + packet])
        answers = re.findall(rb"<(\d+)>", read_all(connection))
    assert list(map(int, answers)) == [*sizes, 0]


def test_pipelined_requests_wait_in_the_socket_and_not_in_memory(server, connect):
    connection = connect(b"")
    connection.setblocking(False)
    requests = post(b"x", b"/?0.01") * 20_000
    sent = answers = 0
    while answers < 20:
        with suppress(BlockingIOError, ssl.SSLWantWriteError):
            sent += connection.send(requests[sent:])
        with suppress(BlockingIOError, ssl.SSLWantReadError):
            answers += connection.recv(1 << 16).count(b"<1>")
    assert 0 < max(len(each.pipeline) for each in list(server.held)) < 400


def test_a_request_hears_that_its_caller_left_though_another_is_behind_it(server, connect):
    with connect(post(b"", b"/wait") + GET):
        wait_for(lambda: server.events, "the request", 10)
    wait_for(lambda: "http.disconnect" in server.events, "the disconnect", 5)


@pytest.mark.parametrize("start", [b"GET /?", b"GET / HTTP/1.1\r\nX: "])
@pytest.mark.parametrize(
    ("size", "status"), [(65_536, b"200"), (65_537, b"400"), (120_000, b"400")]
)
def test_a_head_over_the_limit_is_refused_even_if_it_comes_whole(connect, start, size, status):
    end = b" HTTP/1.1\r\n\r\n" if start.endswith(b"?") else b"\r\n\r\n"
    connection = connect(b"")
    with suppress(OSError):  # TLS sends 16 KiB at a time, so the refusal may come before the end.
        connection.sendall(start.ljust(size - len(end), b"0") + end)
    response = connection.recv(1000)
    assert response.split()[1] == status
    assert (b"over 65,536 bytes" in response) == (status == b"400")


def test_a_bad_request_does_not_write_into_the_response_before_it(connect):
    connection = connect(post(b"", b"/huge"))
    first = connection.recv(12)
    connection.sendall(b"nonsense\r\n\r\n")
    assert first == b"HTTP/1.1 200"
    assert b"HTTP/1.1 400" not in read_all(connection)


def test_connections_that_wait_for_their_caller_are_closed(server, connect, monkeypatch):
    monkeypatch.setattr(http_server, "IDLE_SECONDS", 0.3)
    for data in (b"", GET[:-2], GET + GET[:-2], post(b"abc", b"/refuse")[:-1], post(b"", b"/huge")):
        connect(data)
    assert connect(post(b"a", b"/?0.6")).recv(1000).endswith(b"<1>")
    wait_for(lambda: not server.held, "the server to close them all", 5)


@pytest.mark.parametrize(
    "sent", [b"", b"\x16\x03\x01\x02\x00\x01"], ids=["nothing", "half a hello"]
)
@pytest.mark.parametrize("server", ["tls"], indirect=True)
def test_unfinished_handshakes_count_against_the_limit_and_are_closed(server, sent, monkeypatch):
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(socket.create_connection(server.address, 10)) for _ in range(110)
        ]
        stalled[-1].sendall(sent)
        assert read_all(stalled[0]) == b""
        with server.open() as connection:
            connection.sendall(GET)
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")
        monkeypatch.setattr(http_server, "IDLE_SECONDS", 0.3)
        assert read_all(stalled[-1]) == b""
