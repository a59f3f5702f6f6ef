"""The routes and bodies that the built-in server, `KServeModel` and TorchServe share."""

import gzip
import json
import struct

import pytest

from support.servers import at_once

JSON = {"content-type": "application/json"}
ENVELOPE = b'{"instances": ["\xc3\xa9", 2]}'
ECHOED = {"predictions": ["é", 2]}
TWO_MEMBERS = gzip.compress(ENVELOPE[:9]) + gzip.compress(ENVELOPE[9:])
BINARY = {"b64": "/wA="}


def typed(content, content_type, **headers):
    return {"content": content, "headers": {"content-type": content_type, **headers}}


@pytest.mark.parametrize(
    ("request_", "answer"),
    [
        ({"content": ENVELOPE, "headers": JSON}, ECHOED),
        ({"content": ENVELOPE}, ECHOED),
        (typed(b"\xef\xbb\xbf" + ENVELOPE, "Application/JSON; charset=UTF-8"), ECHOED),
        (typed(ENVELOPE.decode().encode("utf-16"), "application/json"), ECHOED),
        (
            typed(gzip.compress(ENVELOPE), "application/json", **{"Content-Encoding": "gzip"}),
            ECHOED,
        ),
        (typed(ENVELOPE.decode().encode("utf-16-le"), "application/json"), ECHOED),
        (typed(ENVELOPE.decode().encode("cp1252"), "application/json; charset=cp1252"), ECHOED),
        (typed(ENVELOPE, "application/octet-stream"), ECHOED),
        (typed(TWO_MEMBERS, "application/json", **{"Content-Encoding": "gzip"}), ECHOED),
        (typed(b'["a\nb"]', "application/json"), ["a\nb"]),
        (typed("hé".encode("utf-16-be"), "text/plain"), "hé"),
        (typed(b"data=%E9", "application/x-www-form-urlencoded; charset=ISO-8859-1"), "é"),
        ({"files": {"data": ("f", b"[1" + b" " * 9000 + b"]", "application/json")}}, [1]),
        ({"json": [[1, 2, 3]]}, [[1, 2, 3]]),
        ({"json": []}, []),
        ({"json": {"inputs": "a"}}, {"inputs": "a"}),
        ({"json": "a"}, "a"),
        (typed(b"null", "application/json"), None),
        (typed(b"[1]", "text/plain"), "[1]"),
        (typed(b"\xef\xbb\xbfa", "text/plain"), "a"),
        (typed(b"", "text/plain"), ""),
        (typed(b"\xe9", "text/plain; charset=ISO-8859-1"), "é"),
        (typed(b"\xff\x00", "image/png"), BINARY),
        ({"content": b"\xff\x00"}, BINARY),
        ({"data": {"data": "a b&é"}}, "a b&é"),
        ({"data": {"data": ENVELOPE.decode()}}, ECHOED),
        ({"data": {"a": "1", "url_path": "2"}}, {"a": "1", "url_path": "2"}),
        ({"files": {"body": ("f", b"\xff\x00", "image/png")}}, BINARY),
        ({"files": {"data": ("f", b"[1]", "application/json")}}, [1]),
        (
            {"files": {"image": ("f", b"\xff\x00", "image/png")}, "data": {"a": "é"}},
            {"image": BINARY, "a": "é"},
        ),
    ],
)
def test_predictions(server, request_, answer):
    response = server.post("/predictions/{}", **request_)
    assert (response.status_code, response.json()) == (200, answer)
    assert response.headers["content-type"] == "application/json"


@pytest.mark.parametrize(
    ("request_", "text"),
    [
        (typed(gzip.compress(ENVELOPE), "application/json"), "Content-Encoding: gzip"),
        (typed(ENVELOPE.decode().encode("cp1252"), "application/json"), "charset=windows-1252"),
        ({"content": b"'{instances:[a]}'"}, "cmd.exe"),
        ({"files": [("data", ("f", bytes(9000))), ("data", ("g", b"a"))]}, "twice"),
    ],
)
def test_a_request_that_cannot_be_read_is_told_what_to_change(server, request_, text):
    response = server.post("/predictions/{}", **request_)
    assert response.status_code == 400
    assert text in response.json()["error"]


def test_no_items_get_no_answers(server):
    assert server.predict([]) == []
    assert server.post("/predictions/{}", json={"instances": []}).json() == {"predictions": []}
    tensor = {"name": "predictions", "shape": [0], "datatype": "BYTES", "data": []}
    assert server.post("/v2/models/{}/infer", json={"inputs": [tensor]}).json()["outputs"] == [
        tensor
    ]
    for path, key in [("/v1/models/{}:predict", "instances"), ("/v2/models/{}/infer", "inputs")]:
        for body in ([], {"inputs": []}):
            response = server.post(path, json=body)
            assert response.status_code == 400
            assert key in response.json()["error"] or "is empty" in response.json()["error"]


@pytest.mark.parametrize("headers", [{}, JSON, {"content-type": "text/plain"}])
def test_v1_and_v2_parse_json_whatever_the_content_type(server, headers):
    assert server.post("/v1/models/{}:predict", content=ENVELOPE, headers=headers).json() == ECHOED
    inputs = [
        {"name": "text", "shape": [2], "datatype": "BYTES", "data": ["a", "b"]},
        {"name": "pixels", "shape": [2, 2], "datatype": "UINT8", "data": [1, 2, 3, 4]},
    ]
    body = json.dumps({"id": "é", "inputs": inputs, "parameters": {"pause": "0"}})
    assert server.post("/v2/models/{}/infer", content=body, headers=headers).json() == {
        "model_name": server.name,
        "id": "é",
        "outputs": [inputs[0], {**inputs[1], "datatype": "INT64"}],
    }


def test_v2_binary_extension(server):
    tensor = {"name": "x", "shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": 6}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    element = struct.pack("<I", 2) + b"\xff\x00"
    headers = {"Inference-Header-Content-Length": str(len(head))}
    response = server.post("/v2/models/{}/infer", content=head + element, headers=headers)
    length = int(response.headers["inference-header-content-length"])
    assert json.loads(response.content[:length])["outputs"] == [{**tensor, "name": "predictions"}]
    assert response.content[length:] == element


def test_nothing_sent_or_returned_ends_the_worker(server):
    pid = server.predict([0], tell=True)[0]["pid"]
    assert server.predict(["surrogate", "\udfff"]) == ["\ud800", "\udfff"]
    huge, *others = at_once(server.predict, [["huge"], [1], [2]])
    assert huge == ["0123456789" * 1_500_000]
    assert others == [[1], [2]]
    for content, status in [
        (b"{", 400),
        (b"", 400),
        (b"\xff", 400),
        (b"[" * 100_000, 413),
        (b"[" * 900 + b"]" * 900, 413),
    ]:
        for path in ("/predictions/{}", "/v1/models/{}:predict", "/v2/models/{}/infer"):
            assert server.post(path, content=content, headers=JSON).status_code == status
    odd = {"body": "x", "describe": "True", "ts_stream_next": "true", **JSON}
    assert server.post("/predictions/{}", content=b"1", headers=odd).json() == 1
    assert server.predict([0], tell=True)[0]["pid"] == pid


def test_an_unknown_model_is_a_404(server):
    assert server.post("/v1/models/other:predict", json={"instances": [1]}).status_code == 404


def test_a_parameter_beside_instances_is_not_ignored(server):
    response = server.post("/predictions/{}", json={"instances": [1], "pause": 0, "id": 1})
    assert response.status_code == 400
    assert '"pause" under "parameters"' in response.json()["error"]
    assert "-F pause=VALUE" in response.json()["error"]
