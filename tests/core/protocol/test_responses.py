"""A handler's `Response` on each route."""

import json

import pytest

from support.bodies import response_to, send
from surehand import Handler, Response
from surehand.core.protocol.decoding import WireFormat
from surehand.core.protocol.messages import HttpResponse
from surehand.testing import Client

IN_JSON = {"b64": "/w==", "content_type": "image/png"}
AS_JSON = {"content_type": "application/json"}


class Files(Handler):
    def predict(self, kinds: list[str], nested: bool = False):
        files = [Response(b"\xff", f"image/{kind}", {"X-A": "1"}, 201) for kind in kinds]
        return [{"files": [file], "score": float("nan")} for file in files] if nested else files


@pytest.fixture(scope="module")
def client():
    return Client(Files)


@pytest.mark.parametrize(
    "request_",
    [{"json": "png"}, {"json": {"inputs": "png"}}, {"files": {"a": ("a.txt", b"png")}}],
)
def test_the_answer_to_a_single_item_is_the_response(client, request_):
    headers = {"content-type": "image/png", "x-a": "1"}
    assert response_to(client, **request_) == HttpResponse(b"\xff", 201, headers)


@pytest.mark.parametrize(
    ("route", "body", "answer"),
    [
        (WireFormat.PREDICTIONS, ["png"], [IN_JSON]),
        (WireFormat.PREDICTIONS, {"instances": ["png"]}, {"predictions": [IN_JSON]}),
        (WireFormat.PREDICTIONS, {"inputs": ["png"]}, [IN_JSON]),
        (
            WireFormat.PREDICTIONS,
            {"inputs": "png", "nested": True},
            {"files": [IN_JSON], "score": None},
        ),
        (WireFormat.V1, {"inputs": "png"}, IN_JSON),
    ],
)
def test_inside_json_it_is_base64(client, route, body, answer):
    expected = HttpResponse(json.dumps(answer, separators=(",", ":")).encode())
    assert response_to(client, route, json=body) == expected


def v2(*kinds, **parameters):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [len(kinds)], "data": kinds}
    return {"inputs": [tensor], "parameters": parameters}


def test_v2_json_has_the_same_object_in_each_element(client):
    (output,) = send(client, WireFormat.V2, json=v2("png", "png"))["outputs"]
    assert (output["parameters"], list(map(json.loads, output["data"]))) == (AS_JSON, [IN_JSON] * 2)


def binary(client, *kinds):
    response = response_to(client, WireFormat.V2, json=v2(*kinds, binary_data_output=True))
    length = int(response.headers["inference-header-content-length"])
    (output,) = json.loads(response.body[:length])["outputs"]
    return output["parameters"]["content_type"], response.body[length:]


def test_binary_v2_has_the_files_themselves_if_they_are_of_one_type(client):
    assert binary(client, "png", "png") == ("image/png", b"\1\0\0\0\xff" * 2)
    content_type, content = binary(client, "png", "gif")
    assert content_type == "application/json"
    assert content.endswith(b'{"b64":"/w==","content_type":"image/gif"}')
