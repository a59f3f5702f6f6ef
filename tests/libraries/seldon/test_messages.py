"""Seldon's messages, on REST and gRPC."""

import json
import math

import pytest

from support.seldon import INSTALLED, message_class, seldon

ROWS = [[1, "é"], {"a": None}, [], True]


def data(**kind):
    return {"data": kind}


def tensor(shape, values):
    return data(tensor={"shape": shape, "values": values})


def payload(response):
    assert response.status_code == 200, response.text
    message = response.json()
    message.pop("meta")
    message.get("data", {}).pop("names", None)
    return message


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (data(ndarray=ROWS, names=["a", "b"]), data(ndarray=ROWS)),
        (data(ndarray=[["a"], ["b"]]), data(ndarray=[["a"], ["b"]])),
        (data(ndarray=[]), data(ndarray=[])),
        (tensor([2, 2], [1, 2, 3, 4.5]), tensor([2, 2], [1, 2, 3, 4.5])),
        ({"strData": "[é]"}, {"strData": "[é]"}),
        ({"strData": ""}, {"strData": ""}),
        ({"strData": "bytes"}, {"binData": "/w=="}),
        ({"strData": "nan"}, {"jsonData": None}),
        ({"binData": "/wA="}, {"binData": "/wA="}),
        ({"binData": "YWJj"}, {"binData": "YWJj"}),
        ({"jsonData": {"a": [1]}}, {"jsonData": {"a": [1]}}),
        ({"jsonData": None}, {"jsonData": None}),
        ({"jsonData": ["bytes", 2]}, {"jsonData": [{"b64": "/w=="}, 2]}),
        ({"jsonData": {"instances": ["a"]}}, {"jsonData": {"predictions": ["a"]}}),
    ],
)
def test_each_kind_is_answered_in_kind(server, sent, answer):
    assert payload(server.send(sent)) == answer


def test_parameters_go_in_the_tags_or_the_envelope_and_other_tags_pass_on(server):
    meta = {"puid": "p-1", "tags": {"team": "a"}, "requestPath": {"before": "image"}}
    tagged = {**meta, "tags": {"team": "a", "parameters": {"tell": True}}}
    answer = server.send({"strData": "a", "meta": tagged}).json()
    assert (answer["jsonData"]["chunk"], answer["meta"]) == (["a"], meta)
    answer = server.send({"jsonData": {"instances": ["a"], "parameters": {"tell": True}}}).json()
    assert answer["jsonData"]["predictions"][0]["chunk"] == ["a"]


@pytest.mark.parametrize(
    ("sent", "answer", "failed"),
    [
        (data(ndarray=["a", "refuse", "raise"]), data(ndarray=["a", None, None]), [1, 2]),
        (tensor([2], [1, 2]), tensor([2], [1, 2]), []),
        ({"strData": "refuse"}, {"jsonData": None}, [0]),
        ({"jsonData": ["refuse", "a"]}, {"jsonData": [None, "a"]}, [0]),
    ],
)
def test_items_fail_one_by_one_if_a_tag_asks(server, sent, answer, failed):
    response = server.send({**sent, "meta": {"tags": {"on_error": "item", "team": "a"}}})
    assert payload(response) == answer
    tags = response.json()["meta"]["tags"]
    assert [error["index"] for error in tags.pop("errors")] == failed
    assert tags == {"team": "a"}


def test_a_tensor_whose_answers_are_not_numbers_gets_an_ndarray(server):
    told = {**tensor([1, 1], [7]), "meta": {"tags": {"parameters": {"tell": True}}}}
    assert server.send(told).json()["data"]["ndarray"][0]["item"] == [7]


@pytest.mark.parametrize(
    ("sent", "status", "text"),
    [
        ({}, 400, 'one of "data", "strData"'),
        (data(names=["a"]), 400, 'needs "ndarray" or "tensor"'),
        (tensor([2, 2], [1]), 400, "shape"),
        ({"strData": "a", "meta": {"tags": {"pause": 1}}}, 400, '"pause" is out of place'),
        ({"strData": "a", "meta": {"tags": {"parameters": 1}}}, 400, "must be an object"),
        (data(ndarray=["a" * 1_000_000]), 413, "max_body_bytes"),
        ({"strData": "a", "meta": {"tags": {"on_error": "skip"}}}, 400, '"item" or "request"'),
        ({"strData": "refuse"}, 400, "strData: not that"),
    ],
)
def test_a_bad_message_is_told_the_cause(server, sent, status, text):
    response = server.send(sent)
    assert response.status_code == status
    assert text in response.json()["status"]["info"]


@pytest.mark.parametrize(
    ("sent", "status", "text"),
    [
        ([1], 400, "expected a Seldon message"),
        ({"instances": [1]}, 400, "expected a Seldon message"),
        ({"strData": "a", "jsonData": 1}, 400, "expected a Seldon message"),
        ({"strData": 1}, 400, '"strData" must be text'),
        ({"binData": "./a.png"}, 400, "expected base64"),
        ({"data": [1]}, 400, '"data" must be an object'),
        (data(ndarray="a"), 400, '"ndarray" must be a list'),
        (tensor([1], ["a"]), 400, "FP64"),
        ({"strData": "a", "on_error": "item"}, 400, '"on_error" is out of place'),
        (data(ndarray=["a"], on_error="item"), 400, '"on_error" is out of place'),
        ({"strData": "a", "meta": 1}, 400, '"meta" must be an object'),
        ({"strData": "a", "parameters": {"tell": True}}, 400, '"parameters" is out of place'),
        ({"jsonData": json.loads("[" * 200 + "]" * 200)}, 413, "nested"),
    ],
)
def test_what_only_json_can_get_wrong(rest, sent, status, text):
    response = rest.send(sent)
    assert response.status_code == status
    code = "invalid_input" if status == 400 else "too_large"
    expected = {"code": status, "reason": code, "status": "FAILURE"}
    assert expected.items() < response.json()["status"].items()
    assert text in response.json()["status"]["info"]


def test_forms_and_the_request_id(rest):
    upload = {"files": {"binData": ("f", b"\xff\x00")}, "headers": {"x-request-id": "id-1"}}
    response = rest.post("/predict", **upload)
    assert (payload(response), response.headers["x-request-id"]) == ({"binData": "/wA="}, "id-1")
    assert payload(rest.post("/predict", data={"json": '{"strData": "é"}'})) == {"strData": "é"}


def test_text_that_protobuf_cannot_carry_fails_only_there(rest, grpc):
    assert rest.predict(["surrogate"]) == ["\ud800"]
    assert grpc.v1(["surrogate"]).json()["code"] == "model_failed"


def test_nan_can_be_sent_by_grpc(grpc):
    message = message_class()()
    message.data.tensor.shape.append(2)
    message.data.tensor.values.extend([math.nan, 1])
    assert list(grpc.call(message).data.ndarray) == [None, 1]


def test_payload_passthrough_leaves_the_parsing_to_surehand(project):
    env = {**INSTALLED, "PAYLOAD_PASSTHROUGH": "true"}
    with seldon(project(), "Model", "--grpc-workers", 0, env=env) as server:
        assert server.predict(["é", "nan"]) == ["é", None]
        assert payload(server.post("/predict", files={"binData": b"a"})) == {"binData": "YQ=="}
        response = server.post("/predict", content=b"{", headers={"content-type": "text/plain"})
        assert (response.status_code, response.json()["status"]["code"]) == (400, 400)
        assert "not valid JSON" in response.text
