"""TorchServe's gRPC management service, on the real TorchServe and on surehand."""

import json
import re
import shutil

import grpc
import pytest
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb
from kserve.protocol.grpc.grpc_predict_v2_pb2_grpc import GRPCInferenceServiceStub

from classic.stores import on_surehand, wait_for_workers
from support.servers import at_once
from support.torchserve_grpc import call, channel_to

pytestmark = pytest.mark.slow

WRITES = ("RegisterModel", "ScaleWorker", "SetDefault", "UnregisterModel")
_OF_A_WORKER = re.compile(r'("(?:id|pid|startTime|memoryUsage)": "?)[^",\\]+')

# A line has the code that both must give, a method, and fields. WAIT waits for the workers.
SCRIPTS = {
    "versions": """
        OK RegisterModel url=m.mar initial_workers=1 synchronous=true
        UNKNOWN RegisterModel url=m.mar
        OK RegisterModel url=m2.mar initial_workers=1 batch_size=3 max_batch_delay=7
        WAIT
        OK Predictions model_name=m
        OK Predictions model_name=m model_version=2.0
        OK ListModels limit=100
        OK DescribeModel model_name=m model_version=all
        UNKNOWN UnregisterModel model_name=m
        NOT_FOUND SetDefault model_name=m model_version=3.0
        NOT_FOUND SetDefault model_name=m
        OK SetDefault model_name=m model_version=2.0
        OK Predictions model_name=m
        NOT_FOUND UnregisterModel model_name=m model_version=3.0
        OK UnregisterModel model_name=m model_version=1.0
        INTERNAL Predictions model_name=m model_version=1.0
        OK UnregisterModel model_name=m
        NOT_FOUND UnregisterModel model_name=m
        INTERNAL Predictions model_name=m
    """,
    "scaling": """
        OK RegisterModel url=m.mar model_name=s response_timeout=7 startup_timeout=9
        OK DescribeModel model_name=s
        INTERNAL Predictions model_name=s
        INTERNAL StreamPredictions model_name=s model_version=1.0
        OK Ping
        OK ScaleWorker model_name=s min_worker=2 max_worker=3 synchronous=true
        OK DescribeModel model_name=s
        OK ScaleWorker model_name=s model_version=1.0 min_worker=-1 synchronous=true timeout=5
        OK DescribeModel model_name=s customized=true
        INVALID_ARGUMENT ScaleWorker model_name=s min_worker=2 max_worker=1
        NOT_FOUND ScaleWorker model_name=s model_version=2.0
        OK ScaleWorker model_name=s
        OK Predictions model_name=s
        OK UnregisterModel model_name=s
    """,
    "registering": """
        OK RegisterModel url=unpacked initial_workers=1 synchronous=true handler=other.py
        OK Predictions model_name=unpacked
        OK UnregisterModel model_name=unpacked
        OK RegisterModel url=m.mar runtime=python batch_size=-2 max_batch_delay=-2 s3_sse_kms=true
        OK DescribeModel model_name=m
        OK UnregisterModel model_name=m
        INTERNAL RegisterModel url=broken.mar initial_workers=1 synchronous=true
        NOT_FOUND DescribeModel model_name=broken
    """,
    "mistakes": """
        INVALID_ARGUMENT RegisterModel
        NOT_FOUND RegisterModel url=absent.mar
        NOT_FOUND RegisterModel url=../outside
        NOT_FOUND RegisterModel url=file://FOLDER/model-store/m.mar
        INVALID_ARGUMENT RegisterModel url=file://FOLDER/elsewhere/absent.mar
        INVALID_ARGUMENT RegisterModel url=m.mar runtime=perl
        NOT_FOUND ScaleWorker model_name=absent
        NOT_FOUND SetDefault model_name=absent model_version=1.0
        NOT_FOUND SetDefault
        INVALID_ARGUMENT UnregisterModel
        NOT_FOUND DescribeModel
        NOT_FOUND DescribeModel model_name=absent model_version=all customized=true
        NOT_FOUND DescribeModel model_name=first model_version=2.0
        INTERNAL DescribeModel model_name=absent customized=true
        INTERNAL DescribeModel model_name=first model_version=2.0 customized=true
        OK ListModels
        OK ListModels limit=-1 next_page_token=-1
        OK ListModels limit=1
        OK ListModels limit=101 next_page_token=5
    """,
}


def assert_same(pair, method, **fields):
    """Gives the outcome that both had. TorchServe gives no details with UNKNOWN."""
    theirs, ours = at_once(lambda server: call(server, method, **fields), pair)
    compared = ours._replace(details="") if ours.code == "UNKNOWN" else ours
    assert _OF_A_WORKER.sub(r"\1", repr(compared)) == _OF_A_WORKER.sub(r"\1", repr(theirs)), fields
    return ours


def fields_of(words):
    pairs = (word.split("=") for word in words)
    return {
        name: json.loads(text) if re.fullmatch(r"-?\d+|true", text) else text
        for name, text in pairs
    }


@pytest.fixture
def tidied(managed):
    """A script that fails would leave models with no workers, for which later tests would wait."""
    yield
    for server in managed:
        for path in ("m/1.0", "m/2.0", "m", "s", "unpacked"):
            server.http.delete(f"{server.management_url}/models/{path}")


@pytest.mark.usefixtures("tidied")
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_gets_the_same_answers(managed, name):
    for line in SCRIPTS[name].replace("FOLDER", str(managed.surehand.folder)).strip().splitlines():
        if line.strip() == "WAIT":
            at_once(wait_for_workers, managed)
            continue
        code, method, *words = line.split()
        outcome = assert_same(managed, method, **fields_of(words))
        assert (outcome.code, bool(outcome.details)) == (code, code != "OK"), line


def test_the_handler_describes_itself_in_the_same_way(pair):
    outcome = assert_same(pair, "DescribeModel", model_name="echo", customized=True)
    [described] = json.loads(*outcome.messages)
    assert described["customizedMetadata"]["headers"] == {"describe": "True"}


def test_writes_need_the_model_api(pair):
    """TorchServe lets anyone scale a model or change its default version."""
    refused = assert_same(pair, "UnregisterModel", model_name="echo")
    assert refused.code == "PERMISSION_DENIED"
    assert assert_same(pair, "RegisterModel", url="unlisted.mar") == refused
    for method in WRITES:
        assert call(pair.surehand, method, model_name="echo") == refused


def kserve_call(address, method, name, metadata=()):
    with channel_to(address) as channel:
        start = getattr(GRPCInferenceServiceStub(channel), method)
        try:
            start(getattr(pb, f"{method}Request")(model_name=name), timeout=60, metadata=metadata)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def test_each_port_serves_its_own_service(managed):
    for server in managed:
        outcome = call(server, "Ping", address=server.grpc_management_address)
        assert outcome.code == "UNIMPLEMENTED"
        for method in WRITES:
            outcome = call(server, method, address=server.grpc_address, model_name="first")
            assert outcome.code == "UNIMPLEMENTED"
    server = managed.surehand
    assert server.grpc_management_address.rpartition(":")[2] in outcome.details
    assert call(server, "ListModels", address=server.grpc_address).code == "OK"


def test_kserves_repository_calls_use_the_same_registry(managed):
    server = managed.surehand
    port = server.grpc_management_address
    assert kserve_call(server.grpc_address, "RepositoryModelUnload", "first") == "UNIMPLEMENTED"
    assert kserve_call(port, "RepositoryModelLoad", "absent") == "NOT_FOUND"
    assert kserve_call(port, "RepositoryModelLoad", "tarred") == "OK"
    assert call(server, "Predictions", model_name="tarred").messages == [b"tarred 1.0 1"]
    assert kserve_call(port, "RepositoryModelUnload", "tarred") == "OK"
    assert kserve_call(port, "RepositoryModelUnload", "tarred") == "NOT_FOUND"


def test_one_port_can_serve_all_and_only_ping_needs_no_key(managed, tmp_path):
    key = [("authorization", "Bearer a-key")]
    with on_surehand(tmp_path, "--enable-model-api", SUREHAND_API_KEY="a-key") as server:
        shutil.copy(managed.surehand.folder / "model-store/m.mar", tmp_path)
        assert call(server, "Ping").code == "OK"
        streams = ("StreamPredictions", "StreamPredictions2")
        for method in (*WRITES, *streams, "Predictions", "ListModels", "DescribeModel"):
            assert call(server, method).code == "UNAUTHENTICATED", method
        assert kserve_call(server.grpc_address, "RepositoryModelLoad", "m") == "UNAUTHENTICATED"
        assert call(server, "RegisterModel", key, url="m.mar", initial_workers=1).code == "OK"
        assert call(server, "Predictions", key, model_name="m").messages == [b"m 1.0 1"]


def test_a_management_port_for_http_closes_the_grpc_port_to_writes_too(tmp_path):
    with on_surehand(tmp_path, "--enable-model-api", "--management-port", "0") as server:
        outcome = call(server, "RegisterModel", url="m.mar")
    assert (outcome.code, "--grpc-management-port" in outcome.details) == ("UNIMPLEMENTED", True)
