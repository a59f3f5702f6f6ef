"""A fault inside the front end is logged in full, and its text reaches no caller."""

import sys

import grpc
import pytest

from support.probes import PROBE, grpc_call, infer_request
from support.servers import serve

BROKEN_FRONT_END = """
from surehand.cli.main import main
from surehand.server import dialects, registry

def fail(*_):
    raise RuntimeError("postgres://user:hunter2@db")

registry.ModelRegistry.ready = property(fail)
dialects.NativeDialect.decode_http = dialects.NativeDialect.decode_grpc = fail
main()
"""


@pytest.mark.slow
def test_no_route_quotes_an_internal_exception():
    with serve(PROBE, command=[sys.executable, "-c", BROKEN_FRONT_END]) as server:
        texts = [server.v1([1]).text, server.get("/ping").text, server.get("/v2/health/ready").text]
        numbers = infer_request(server, "INT64", [1], int64_contents=[1])
        for method, request in [("ServerReady", b""), ("ModelInfer", numbers)]:
            with pytest.raises(grpc.RpcError) as failure:
                grpc_call(server, f"/inference.GRPCInferenceService/{method}", request)
            texts.append(failure.value.details())
        assert [text for text in texts if "hunter2" in text or "internal_error" not in text] == []
        assert server.log.count("RuntimeError: postgres") >= len(texts)
