"""The parts of `Request`, `RequestError` and `Response` that only some hosts or protocols have."""

import json

import grpc
import pytest

from support.probes import grpc_call, infer_request
from support.servers import stock_torchserve

MODEL_INFER = "/inference.GRPCInferenceService/ModelInfer"
IN_JSON = {"b64": "YQ==", "content_type": "image/png"}
FILE = 'respond:{"content": "a", "content_type": "image/png"}'


@pytest.fixture(params=["built_in", "kserve_model"])
def own_server(request):
    return request.getfixturevalue(request.param)


def over_grpc(server, word, metadata=()):
    request = infer_request(server, "BYTES", [1], bytes_contents=[word.encode()])
    return grpc_call(server, MODEL_INFER, request, metadata=metadata).outputs[-1]


def test_grpc_metadata_are_headers(own_server):
    output = over_grpc(own_server, "request", [("x-user", "ann"), ("x-bin", b"\xff")])
    headers = json.loads(output.contents.bytes_contents[0])
    assert (headers["x-user"], headers["x-bin"]) == ("ann", "/w==")


@pytest.mark.parametrize(
    ("status", "name"),
    [
        (403, "PERMISSION_DENIED"),
        (409, "ABORTED"),
        (422, "INVALID_ARGUMENT"),
        (460, "FAILED_PRECONDITION"),
        (501, "UNIMPLEMENTED"),
        (599, "INTERNAL"),
    ],
)
def test_a_handlers_status_on_grpc(own_server, status, name):
    with pytest.raises(grpc.RpcError) as refusal:
        over_grpc(own_server, f"status:{status}")
    assert refusal.value.code().name == name
    assert json.loads(refusal.value.details())["code"] == "refused"


def test_a_response_on_grpc_is_the_file(own_server):
    output = over_grpc(own_server, FILE)
    assert output.contents.bytes_contents == [b"a"]
    assert output.parameters["content_type"].string_param == "image/png"


def test_on_the_v1_and_v2_routes_a_response_is_json(server):
    assert server.post(server.v1_path, json={"inputs": FILE}).json() == IN_JSON
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [FILE]}
    (output,) = server.post("/v2/models/{}/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert json.loads(output["data"][0]) == IN_JSON


def test_on_error_on_the_v1_route(server):
    document = server.post(
        server.v1_path, json={"instances": [1, "refuse"], "on_error": "item"}
    ).json()
    assert (document["predictions"], document["errors"][0]["index"]) == ([1, None], 1)


def test_on_error_in_the_query_is_told_its_place(own_server):
    response = own_server.post("/predictions/{}?on_error=item", json={"instances": [1]})
    assert response.status_code == 400
    assert 'put "on_error" beside "instances"' in response.json()["error"]


@pytest.mark.slow
def test_torchserves_token_does_not_reach_the_handler(archive):
    with stock_torchserve(
        archive.parent, "model", "load_models=all\ndefault_workers_per_model=1", tokens=True
    ) as server:
        sent = {"Authorization": f"Bearer {server.tokens['inference']['key']}", "X-User": "ann"}
        headers = server.post("/predictions/{}", json="request", headers=sent).json()["headers"]
        assert (headers["x-user"], headers.get("authorization")) == ("ann", None)
