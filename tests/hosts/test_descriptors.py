"""The built-in server with more callers than it has file descriptors."""

import os
import signal
import socket
from contextlib import ExitStack

import grpc
import httpx
import pytest

from support.probes import PROBE, infer_request
from support.servers import SUREHAND, sending, serve

pytestmark = pytest.mark.slow
INFER = "/inference.GRPCInferenceService/ModelInfer"
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


@pytest.fixture(scope="module")
def server():
    with serve(PROBE, command=["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", *SUREHAND]) as server:
        yield server


def connect(address):
    host, port = address.removeprefix("http://").split(":")
    return socket.create_connection((host, int(port)), 10)


def is_live(server):
    """Ask on a new connection, as the kubelet does."""
    return httpx.get(f"{server.url}/v2/health/live", trust_env=False, timeout=30).is_success


def test_grpc_metadata_has_one_exact_limit(server):
    request = infer_request(server, "INT64", [1], int64_contents=[1]).SerializeToString()
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary(INFER)
        for _ in range(10):
            assert call(request, metadata=[("x", "a" * 15_000)])
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            call(request, metadata=[("x", "a" * 17_000)])


def test_idle_connections_keep_out_no_probe_request_or_new_worker(server):
    worker = server.predict([0], tell=True)[0]["pid"]
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(connect(server.grpc_address)).sendall(HTTP2_PREFACE)
            stack.enter_context(connect(server.url))
        assert is_live(server)
        os.kill(worker, signal.SIGKILL)
        assert server.predict([1]) == [1]


def test_stalled_bodies_get_429s_before_they_keep_out_a_probe(server):
    with ExitStack() as stack:
        for _ in range(300):
            last = stack.enter_context(sending(server, b"[", length=9))
        assert b"96 requests are open already" in last.recv(1000)
        assert is_live(server)
    server.wait_for(lambda: server.v1([1]).is_success, "room for a request")
