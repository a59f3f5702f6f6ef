"""/openapi.json and the v2 metadata, as models load and are replaced on a real server."""

import pytest
from check.samples import archive
from jsonschema import Draft202012Validator
from kserve.protocol.grpc import grpc_predict_v2_pb2 as pb

from support.probes import grpc_call
from support.servers import serve

HANDLER = """
from surehand import Handler

class Model(Handler):
    '''Takes {0}.'''

    def predict(self, items: list[{0}], times: int{1}) -> list[{0}]:
        return [item * times for item in items]
"""


def body_schema(document, path):
    body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    return Draft202012Validator({**body["schema"], "components": document["components"]})


@pytest.mark.slow
def test_the_schema_follows_the_models_that_are_served(tmp_path):
    archive(tmp_path / "m.mar", handler=HANDLER.format("str", " = 2"))
    archive(tmp_path / "broken.mar", handler=HANDLER.format("set", ""))
    with serve(tmp_path, "--watch") as server:
        document = server.get("/openapi.json").json()
        assert [tag["name"] for tag in document["tags"]] == ["broken", "m", "Any model"]
        assert "not loaded" in document["tags"][0]["description"]
        assert server.get("/v2/models/broken").json()["inputs"] == []
        request = body_schema(document, "/v1/models/m:predict")
        assert request.is_valid({"instances": ["a"], "on_error": "item"})
        assert not request.is_valid({"instances": [1]})

        archive(tmp_path / "m.mar", version="2.0", handler=HANDLER.format("int", ""))
        server.wait_for(lambda: "Takes int." in server.get("/openapi.json").text, "the new version")
        request = body_schema(server.get("/openapi.json").json(), "/predictions/m")
        assert request.is_valid({"instances": [1], "parameters": {"times": 2}})
        assert not any(map(request.is_valid, [1, [1], {"instances": [1]}]))
        method = "/inference.GRPCInferenceService/ModelMetadata"
        asked = pb.ModelMetadataRequest(name="m")
        (tensor,) = grpc_call(server, method, asked, pb.ModelMetadataResponse.FromString).inputs
        assert (tensor.name, tensor.datatype, tensor.shape) == ("input", "INT64", [-1])


@pytest.mark.slow
def test_torchserve_describes_the_same_schema(built_in, torchserve):
    url = f"{torchserve.management_url}/models/{torchserve.name}?customized=true"
    (description,) = torchserve.http.get(url).json()
    published = built_in.get(f"/v2/models/{built_in.name}").json()["schema"]
    assert description["customizedMetadata"]["schema"] == published
    assert published["parameters"]["properties"]["pause"]["default"] == 0


def test_only_the_pages_own_files_are_served(built_in):
    page = built_in.get("/docs")
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    assert built_in.get("/docs/swagger-ui.css").headers["content-type"].startswith("text/css")
    for name in ("docs.html", "redoc.standalone.js", "..%2Fopenapi.yaml", "docsxjs"):
        assert built_in.get(f"/docs/{name}").status_code == 404
