"""The probe handler on each kind of server."""

import json
import sys
from contextlib import contextmanager

import grpc
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb

from support.servers import REPO, running, serve
from surehand.cli.ports import free_ports

PROBE = REPO / "tests/services/probe.py"
_INFERENCE_SERVICE = "/org.pytorch.serve.grpc.inference.InferenceAPIsService/"


def loads_in(folder):
    """The process id of every load so far."""
    file = folder / "loads"
    return [int(line) for line in file.read_text().split()] if file.exists() else []


def marks(server, name):
    """The size of each chunk that ran with this mark."""
    file = server.folder / name
    return [int(line) for line in file.read_text().split()] if file.exists() else []


@contextmanager
def probe(folder, *flags, host="kserve", env=None):
    loads = f"handler.loads={folder / 'loads'}"
    with serve(PROBE, "--set", loads, *flags, host=host, env=env) as server:
        server.folder, server.host = folder, host
        yield server


@contextmanager
def own_model_server(folder, workers):
    http_port, grpc_port = free_ports(2)
    script = PROBE.with_name("own_server.py")
    with running(
        [sys.executable, script, http_port, grpc_port, workers, folder / "loads"]
    ) as server:
        server.name, server.folder = "model", folder
        server.url, server.grpc_address = f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}"
        server.wait_for(lambda: server.get("/v2/models/model/ready").is_success, "the model")
        yield server


def infer_request(server, datatype, shape, **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents or None}
    return pb.ModelInferRequest(model_name=server.name, id="id-1", inputs=[tensor])


def grpc_call(server, method, request, parse=pb.ModelInferResponse.FromString, metadata=()):
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.grpc_address, options) as channel:
        content = request if isinstance(request, bytes) else request.SerializeToString()
        return parse(channel.unary_unary(method)(content, timeout=60, metadata=metadata))


def _field(number, content):
    assert len(content) < 128
    return bytes([number << 3 | 2, len(content)]) + content


def grpc_predictions(server, content, streamed=False):
    """Call TorchServe's `Predictions`, for which its wheel has no message classes."""
    request = _field(1, server.name.encode()) + _field(3, _field(1, b"data") + _field(2, content))
    method = _INFERENCE_SERVICE + ("StreamPredictions" if streamed else "Predictions")
    return grpc_call(server, method, request, lambda reply: json.loads(reply[reply.index(b"{") :]))
