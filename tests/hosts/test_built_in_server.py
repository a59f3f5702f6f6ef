"""gRPC, probes and loading on the built-in server, and on `KServeModel` where that has them."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import kserve
import numpy as np
import psutil
import pytest

from support.probes import PROBE, grpc_call, infer_request, loads_in, marks, own_model_server
from support.servers import SUREHAND, at_once, running, sending
from surehand import Handler, KServeModel
from surehand.cli.ports import free_ports

INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture(params=["built_in", "kserve_model"])
def server(request):
    return request.getfixturevalue(request.param)


def test_kserves_own_clients(server):
    def request():
        tensor = kserve.InferInput("x", [2, 2], "FP32")
        tensor.set_data_from_numpy(np.eye(2, dtype=np.float32))
        return kserve.InferRequest(server.name, [tensor], request_id="1")

    async def call():
        async with kserve.InferenceGRPCClient(server.grpc_address) as client:
            assert await client.is_model_ready(server.name)
            over_grpc = await client.infer(request())
        client = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2"))
        over_rest = await client.infer(server.url, request(), server.name)
        await client.close()
        return over_grpc, over_rest

    for response in asyncio.run(call()):
        assert response.outputs[0].as_numpy().tolist() == [[1, 0], [0, 1]]


def test_grpc_carries_text_bytes_and_parameters(server):
    request = infer_request(server, "BYTES", [2], bytes_contents=["é".encode(), b"\xff"])
    request.parameters["pause"].string_param = "0.001"
    response = grpc_call(server, INFER, request)
    assert response.id == "id-1"
    assert response.outputs[0].contents.bytes_contents == ["é".encode(), b"\xff"]


@pytest.mark.parametrize(
    ("word", "shape", "status", "code"),
    [
        (b"refuse", [1], grpc.StatusCode.INVALID_ARGUMENT, "invalid_input"),
        (b"raise", [1], grpc.StatusCode.INTERNAL, "model_failed"),
        (b"a", [2], grpc.StatusCode.INVALID_ARGUMENT, "invalid_input"),
        (b"a", [10**9], grpc.StatusCode.RESOURCE_EXHAUSTED, "too_large"),
    ],
)
def test_grpc_errors(server, word, shape, status, code):
    with pytest.raises(grpc.RpcError) as refusal:
        grpc_call(server, INFER, infer_request(server, "BYTES", shape, bytes_contents=[word]))
    assert (refusal.value.code(), json.loads(refusal.value.details())["code"]) == (status, code)


def test_probes_and_small_requests_are_answered_during_a_long_one(server):
    with ThreadPoolExecutor() as threads:
        long = threads.submit(server.predict, [0] * 320, pause=0.25, mark="long")
        server.wait_for(lambda: marks(server, "long"), "the long request to begin")
        assert server.get("/v2/health/live").is_success
        assert server.get(f"/v2/models/{server.name}/ready").is_success
        assert server.predict([1]) == [1]
        assert not long.done()


def test_the_model_is_idle_within_one_chunk_of_64_callers_leaving(server):
    body = {"instances": [0] * 32, "parameters": {"pause": 0.3, "mark": "left"}}
    with ExitStack() as callers:
        for _ in range(64):
            callers.enter_context(sending(server, json.dumps(body).encode()))
        server.wait_for(lambda: server.metric("queue_items") > 63 * 32 - 200, "a full queue")
        server.wait_for(lambda: marks(server, "left"), "the work to begin")
    server.wait_for(lambda: server.metric("queue_bytes") == 0, "the front end to notice")
    begun = len(marks(server, "left"))
    server.predict([0] * 4900)  # It would take turns with any work that was left.
    assert len(marks(server, "left")) <= begun + 1 < 64
    assert server.metric("requests_total", code="caller_left") > 32


def test_the_front_end_has_no_torch_and_no_java_and_listens_on_loopback(built_in):
    front = psutil.Process(built_in.process.pid)
    libraries = " ".join(each.path for each in front.memory_maps())
    assert "grpc" in libraries
    assert "libtorch" not in libraries
    assert [child.pid for child in front.children()] == loads_in(built_in.folder)
    listening = [each.laddr.ip for each in front.connections() if each.status == "LISTEN"]
    assert [ip.removeprefix("::ffff:") for ip in listening] == ["127.0.0.1"] * 2


def test_nobody_can_unload_the_model(built_in):
    assert built_in.post("/v2/repository/models/{}/unload").status_code == 404
    with pytest.raises(grpc.RpcError) as refusal:
        grpc_call(built_in, INFER.replace("ModelInfer", "RepositoryModelUnload"), b"\x0a\x05model")
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND
    assert built_in.predict([1]) == [1]


def test_curls_default_content_type_is_read_for_what_it_holds(built_in):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    for path in ("/predictions/{}", "/v1/models/{}:predict"):
        response = built_in.post(path, content='{"instances": ["a=b"]}', headers=headers)
        assert response.json() == {"predictions": ["a=b"]}


def test_ready_means_loaded(tmp_path):
    (port,) = free_ports(1)
    command = [
        *SUREHAND,
        "serve",
        PROBE,
        "--port",
        port,
        "--set",
        f"handler.gate={tmp_path / 'go'}",
    ]
    probes = ["/ping", "/v2/health/ready", "/v2/models/probe/ready", "/v1/models/probe"]
    with running(command) as server:
        server.name, server.url = "probe", f"http://127.0.0.1:{port}"
        server.wait_for(lambda: server.get("/v2/health/live").is_success, "the front end")
        assert [server.get(path).status_code for path in probes] == [503] * 4
        assert server.v1([1]).json()["code"] == "not_ready"
        server.wait_for(lambda: "Still loading probe" in server.log, "a sign of progress")
        (tmp_path / "go").touch()
        server.wait_for(lambda: "Serving probe" in server.log, "the load")
        assert [server.get(path).status_code for path in probes] == [200] * 4


def test_under_ones_own_server_with_two_workers_each_process_that_serves_loads_once(tmp_path):
    with own_model_server(tmp_path, workers=2) as server:
        fresh = {"connection": "close"}
        body = {"instances": [0], "parameters": {"tell": True}}
        pids = set()

        def pid(_):
            return server.post("/v1/models/{}:predict", json=body, headers=fresh).json()[
                "predictions"
            ][0]["pid"]

        server.wait_for(lambda: pids.update(at_once(pid, range(16))) or len(pids) == 2, "both")
        assert sorted(loads_in(tmp_path)) == sorted(pids)
        assert server.process.pid not in pids
        for _ in range(2):  # KServe's ModelServer keeps gRPC in the parent.
            grpc_call(server, INFER, infer_request(server, "INT64", [1], int64_contents=[1]))
        assert sorted(loads_in(tmp_path)) == sorted([*pids, server.process.pid])


class Flaky(Handler):
    loads = 0

    def load(self, model_dir, device):
        Flaky.loads += 1
        if Flaky.loads == 1:
            raise OSError("not mounted yet")
        return (each for each in "unpicklable")

    def predict(self, items):
        return items


def test_kserve_model_reports_a_failed_load_tries_again_and_pickles_unloaded():
    model = KServeModel("flaky", Flaky, error_details=True)

    async def use():
        with pytest.raises(Exception, match="not mounted yet"):
            await model({"instances": [1]})
        while not await model.healthy():
            await asyncio.sleep(0.05)
        return await model({"instances": [1]})

    assert asyncio.run(use())[0] == {"predictions": [1]}
    assert pickle.loads(pickle.dumps(model)).name == "flaky"
    assert Flaky.loads == 2


@pytest.mark.slow
def test_kserve_model_is_neither_live_nor_ready_once_its_cuda_context_is_broken(tmp_path):
    probes = "/", "/v2/health/live", "/v2/models/model/ready"
    with own_model_server(tmp_path, workers=1) as server:
        assert server.v1(["raise"]).status_code == 500
        assert [server.get(path).status_code for path in probes] == [200] * 3
        assert server.v1(["break cuda"]).status_code == 500
        assert [server.get(path).status_code for path in probes] == [503] * 3


def test_a_get_or_a_parameter_in_the_url_is_told_what_to_change(built_in):
    assert "no GET route" in built_in.get("/predictions/model").json()["error"]
    assert (
        'under "parameters"' in built_in.post("/predictions/{}?pause=0", json=[1]).json()["error"]
    )
