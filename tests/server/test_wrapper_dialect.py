"""The dialect of KServe's TorchServe runtime. tests/classic has it on a running server."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.strategies import any_text
from surehand.core.errors import NotReady, QueueFull, RequestError
from surehand.core.protocol.decoding import WireFormat
from surehand.server.dialects import ReceivedRequest
from surehand.server.wrapper_dialect import WrapperDialect
from surehand.torchserve_files.registration import BY_ROUTE, Registration

DIALECT = WrapperDialect("m", Registration("handler.py", envelope=BY_ROUTE))
EVENT = {"specversion": "1.0", "id": "1", "source": "s", "type": "t", "time": "now"}
KEYS = ["instances", "inputs", "id", "name", "shape", "datatype", "data", "parameters"]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda each: st.lists(each, max_size=3) | st.dictionaries(st.sampled_from(KEYS), each),
    max_leaves=8,
)
tensors = st.fixed_dictionaries(dict.fromkeys(("name", "shape", "datatype", "data"), values))
documents = values | st.builds(lambda tensor: {"inputs": [tensor]}, tensors)


def decode(wire_format, body, headers=()):
    return DIALECT.decode_http(
        ReceivedRequest("1", wire_format, False, {}, dict(headers), body), None
    )


@pytest.mark.parametrize(("wire_format", "status"), [(WireFormat.V1, 400), (WireFormat.V2, 422)])
@given(body=st.binary(max_size=20) | documents.map(json.dumps).map(str.encode))
@example(body=b'{"instances": [1e999], "id": "\\ud800", "inputs": []}')
@example(body=json.dumps({**EVENT, "data": None}).encode())
def test_any_body_is_passed_on_as_strict_json_or_refused(wire_format, status, body):
    try:
        [item] = decode(wire_format, body).items
    except RequestError as error:
        response = DIALECT.error_response(error)
        assert response.status == status
        written = response.body
    else:
        [(_, _, written)] = item.fields
    json.loads(written.decode(), parse_constant=pytest.fail)


def test_a_422_lists_only_the_first_faults():
    with pytest.raises(RequestError) as refusal:
        decode(WireFormat.V2, json.dumps({"inputs": [{}] * 1000}).encode())
    assert len(json.loads(DIALECT.error_response(refusal.value).body)["detail"]) == 10


@pytest.mark.parametrize(
    ("error", "status", "words"),
    [
        (NotReady("loading"), 503, "Model with name m is not ready."),
        (QueueFull("the queue is full"), 500, "'the queue is full'}, '503 Service Unavailable'"),
    ],
)
def test_a_busy_model(error, status, words):
    response = DIALECT.error_response(error)
    assert response.status == status
    assert words in json.loads(response.body)["error"]


def test_an_events_attributes_come_back_if_kserve_is_told_to_merge_them(monkeypatch):
    monkeypatch.setenv("CE_MERGE", "true")
    headers = {
        "ce-specversion": "1.0",
        "ce-id": "1",
        "ce-source": "s",
        "ce-type": "t",
        "ce-own": "a",
    }
    decoded = decode(WireFormat.V1, b'{"instances": [1]}', headers)
    response = decoded.reply([(b'{"predictions": [1]}', 200, {})])
    assert response.headers["ce-own"] == "a"
    assert response.headers["ce-id"] not in ("", "1")
