"""The real Seldon wrapper, which has an environment of its own: `make .venv-seldon/.installed`."""

import copy
import json
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache, partial

import grpc
import httpx
from google.protobuf import descriptor_pool, json_format, message_factory

from support.servers import REPO, running
from surehand.cli.ports import free_ports
from surehand.core.devices.processes import kill_group

PYTHON = REPO / ".venv-seldon/bin/python"
INSTALLED = {"PYTHONPATH": str(REPO / "src")}
"""For where no archive brings surehand."""
_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "RESOURCE_EXHAUSTED": 413,
    "INTERNAL": 500,
    "DEADLINE_EXCEEDED": 504,
}
_PRINT_DEFINITIONS = """
from seldon_core.proto.prediction_pb2 import DESCRIPTOR

def show(file):
    for dependency in file.dependencies:
        show(dependency)
    print(file.serialized_pb.hex())

show(DESCRIPTOR)
"""


@contextmanager
def starting_seldon(folder, interface, *flags, env=None):
    """Seldon in `folder`, on free ports of the loopback interface."""
    http, grpc_port, metrics = free_ports(3)
    command = [PYTHON, REPO / "tests/services/seldon_on_loopback.py", interface, *flags]
    command += ["--http-port", http, "--grpc-port", grpc_port, "--metrics-port", metrics]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as private,
        running(
            command, folder, {"TMPDIR": private, "XDG_RUNTIME_DIR": private, **(env or {})}
        ) as server,
    ):
        server.url, server.grpc_address = f"http://127.0.0.1:{http}", f"127.0.0.1:{grpc_port}"
        server.metrics_url = f"http://127.0.0.1:{metrics}/metrics"
        # gunicorn closes a connection after two idle seconds, perhaps just as it is used again.
        server.http.headers["connection"] = "close"
        server.send = partial(_send, server)
        server.v1 = partial(_as_v1, server.send)
        try:
            yield server
        finally:
            # After SIGTERM, Seldon would wait for ever for its gRPC processes.
            kill_group(server.process.pid)


@contextmanager
def seldon(folder, interface, *flags, env=None):
    """Seldon, once it is healthy. `send` takes a Seldon message, and `v1` translates to one."""
    with starting_seldon(folder, interface, *flags, env=env) as server:
        server.wait_for(lambda: server.get("/health/status").is_success, "Seldon to be healthy")
        yield server


@contextmanager
def over_grpc(server):
    """The same server, whose `send` and `v1` go by gRPC and give what REST would."""
    with grpc.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        grpc.channel_ready_future(channel).result(60)
        twin = copy.copy(server)
        twin.call = channel.unary_unary(
            "/seldon.protos.Model/Predict",
            message_class().SerializeToString,
            message_class().FromString,
        )
        twin.send = partial(_send_by_grpc, twin)
        twin.v1 = partial(_as_v1, twin.send)
        yield twin


@cache
def message_class():
    """Seldon's definitions cannot be imported here, nor copied under its licence."""
    pool = descriptor_pool.DescriptorPool()
    for line in subprocess.check_output([PYTHON, "-c", _PRINT_DEFINITIONS], text=True).split():
        pool.AddSerializedFile(bytes.fromhex(line))
    descriptor = pool.FindMessageTypeByName("seldon.protos.SeldonMessage")
    return message_factory.GetMessageClass(descriptor)


def _send(server, message, headers=None):
    headers = {"content-type": "application/json", **(headers or {})}
    return server.post("/api/v1.0/predictions", content=json.dumps(message), headers=headers)


def _send_by_grpc(server, message, headers=None, timeout=60):
    metadata = [(name.lower(), value) for name, value in (headers or {}).items()]
    try:
        answer = server.call(
            json_format.ParseDict(message, message_class()()), timeout=timeout, metadata=metadata
        )
    except grpc.RpcError as error:
        if error.code().name not in _STATUSES or not error.details().startswith("{"):
            raise
        details = json.loads(error.details())
        status = {"info": details["error"], "reason": details["code"]}
        return _response(_STATUSES[error.code().name], {"status": status})
    return _response(200, json_format.MessageToDict(answer))


def _as_v1(send, instances, **parameters):
    response = send({"data": {"ndarray": instances}, "meta": {"tags": {"parameters": parameters}}})
    message = response.json()
    if response.is_success:
        return _response(200, {"predictions": message["data"]["ndarray"]})
    status = message["status"]
    return _response(response.status_code, {"error": status["info"], "code": status["reason"]})


def _response(status, document):
    return httpx.Response(status, content=json.dumps(document))
