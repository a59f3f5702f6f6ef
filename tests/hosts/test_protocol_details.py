"""Scalars, BF16, output names, versions and metadata, as KServe's and Triton's clients use them."""

import json
import struct

import pytest
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb

from support.probes import grpc_call, grpc_predictions, infer_request

SERVICE = "/inference.GRPCInferenceService/"
BF16 = b"\xc0\x3f\x00\xc0"  # 1.5 and -2


@pytest.fixture(params=["built_in", "kserve_model"])
def kserve(request):
    return request.getfixturevalue(request.param)


def tensor(datatype, shape, data, name="predictions"):
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


def outputs(server, sent, path="/v2/models/{}/infer", **more):
    response = server.post(path, json={"inputs": [sent], **more})
    assert response.status_code == 200, response.text
    return response.json()["outputs"]


def test_inputs_on_the_v1_route(server):
    def predict(body):
        return server.post("/v1/models/{}:predict", json=body).json()

    assert predict({"inputs": ["a", [1]]}) == {"predictions": ["a", [1]]}
    assert predict({"inputs": [{"data": "a"}]}) == {"predictions": [{"data": "a"}]}
    assert predict({"inputs": "a", "parameters": {"tell": True}})["item"] == "a"


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (tensor("BYTES", [], ["a"]), tensor("BYTES", [1], ["a"])),
        (tensor("BYTES", [], "a"), tensor("BYTES", [1], ["a"])),
        (tensor("INT32", [], [7]), tensor("INT64", [1], [7])),
        (tensor("BYTES", [-1], ["a", "b"]), tensor("BYTES", [2], ["a", "b"])),
        (tensor("BF16", [1, 2], [1.5, -2]), tensor("FP64", [1, 2], [1.5, -2])),
    ],
    ids=["scalar", "bare scalar", "number", "open shape", "BF16"],
)
def test_json_tensors(server, sent, answer):
    assert outputs(server, sent) == [answer]


@pytest.mark.parametrize(
    ("datatype", "shape", "content", "values"),
    [("BYTES", [], struct.pack("<I", 1) + b"a", ["a"]), ("BF16", [2], BF16, [1.5, -2])],
    ids=["scalar", "BF16"],
)
def test_binary_tensors(server, datatype, shape, content, values):
    sent = {**tensor(datatype, shape, None), "parameters": {"binary_data_size": len(content)}}
    head = json.dumps({"inputs": [sent]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    response = server.post("/v2/models/{}/infer", content=head + content, headers=headers)
    assert response.json()["outputs"][0]["data"] == values


def test_the_only_output_comes_under_the_name_asked_for(server):
    answer = outputs(server, tensor("BYTES", [1], ["a"]), outputs=[{"name": "output-0"}])
    assert answer == [tensor("BYTES", [1], ["a"], "output-0")]


def test_a_scalar_and_output_0_over_grpc(kserve):
    request = infer_request(kserve, "BYTES", [], bytes_contents=[b"a"])
    request.outputs.add(name="output-0")
    (output,) = grpc_call(kserve, SERVICE + "ModelInfer", request).outputs
    assert (output.name, output.shape, output.contents.bytes_contents) == ("output-0", [1], [b"a"])


def test_bf16_over_grpc(built_in):
    request = infer_request(built_in, "BF16", [2])
    with pytest.raises(Exception, match="send BF16 in raw_input_contents"):
        grpc_call(built_in, SERVICE + "ModelInfer", request)
    request.raw_input_contents.append(BF16)
    response = grpc_call(built_in, SERVICE + "ModelInfer", request)
    assert response.raw_output_contents == [struct.pack("<2d", 1.5, -2)]


def test_a_scalar_over_torchserves_grpc(torchserve):
    body = json.dumps({"inputs": [tensor("BYTES", [], ["a"])]}).encode()
    assert grpc_predictions(torchserve, body)["outputs"] == [tensor("BYTES", [1], ["a"])]


@pytest.mark.parametrize("version", ["1.0", "1"])
def test_routes_that_name_a_version(kserve, version):
    name = kserve.name
    path, sent = f"/v2/models/{name}/versions/{version}", tensor("BYTES", [1], ["a"])
    assert kserve.get(f"{path}/ready").json() == {"name": name, "ready": True}
    unversioned = kserve.get(f"/v2/models/{name}").json()
    assert unversioned["inputs"]
    assert "pause" in unversioned["schema"]["parameters"]["properties"]
    assert kserve.get(path).json() == {**unversioned, "versions": ["1.0"]}
    assert outputs(kserve, sent, f"{path}/infer") == [sent]


@pytest.mark.parametrize("end", ["", "/ready"])
def test_an_unknown_version_is_a_404(kserve, end):
    response = kserve.get(f"/v2/models/{kserve.name}/versions/9{end}")
    assert response.status_code == 404
    assert 'no version "9"' in response.json()["error"]


def test_the_server_lists_the_extensions_that_it_has(built_in):
    over_grpc = grpc_call(
        built_in, SERVICE + "ServerMetadata", b"", pb.ServerMetadataResponse.FromString
    )
    listed = built_in.get("/v2").json()["extensions"]
    assert listed == over_grpc.extensions == ["binary_tensor_data", "parameters"]
