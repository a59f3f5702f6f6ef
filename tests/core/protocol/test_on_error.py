import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.bodies import send
from surehand import Handler, InvalidInput
from surehand.core.protocol.decoding import WireFormat
from surehand.testing import Client, RequestError

TENSORS = [{"name": "x", "datatype": "BYTES", "shape": [1], "data": ["a"]}]


class Upper(Handler):
    def predict(self, texts: list[str]):
        if "bad" in texts:
            raise InvalidInput("not that")
        return [text.upper() or None for text in texts]


class OwnParameter(Upper):
    def postprocess(self, answer, on_error: str = "raise"):
        return on_error


class AnyParameter(Upper):
    def postprocess(self, answer, **parameters):
        return parameters


@pytest.fixture(scope="module")
def client():
    return Client(Upper)


@given(
    st.lists(st.sampled_from(["a", "", "bad", None]), max_size=5),
    st.sampled_from(["on_error", "On_Error", "onError", "on-error"]),
    st.sampled_from(["item", "Item", " ITEM "]),
    st.sampled_from([WireFormat.PREDICTIONS, WireFormat.V1, WireFormat.V1_OR_V2]),
)
def test_each_failed_item_is_null_and_listed(client, items, key, value, route):
    document = send(client, route, json={"instances": items, key: value})
    assert document["predictions"] == ["A" if item == "a" else None for item in items]
    failed = [index for index, item in enumerate(items) if item in ("bad", None)]
    assert [list(each) for each in document["errors"]] == [["index", "error", "code"]] * len(failed)
    for index, error in zip(failed, document["errors"], strict=True):
        assert (error["index"], error["code"]) == (index, "invalid_input")
        assert ("not that" if items[index] else "expected text") in error["error"]


@pytest.mark.parametrize("value", ["request", "Request", None])
def test_by_default_the_request_fails(client, value):
    assert send(client, json={"instances": ["a"], "on_error": value}) == {"predictions": ["A"]}
    with pytest.raises(InvalidInput, match="not that"):
        send(client, json={"instances": ["a", "bad"], "on_error": value})


@pytest.mark.parametrize(
    ("more", "text"),
    [
        ({"on_error": "skip"}, 'must be "item" or "request", not "skip"'),
        ({"on_error": True}, 'must be "item" or "request"'),
        ({"on_error": ["item"]}, 'must be "item" or "request"'),
        ({"on_error": "item", "onError": "request"}, "given twice"),
        ({"on_error": "item", "parameters": {"nope": 1}}, "unknown parameter"),
    ],
)
def test_a_bad_request_still_fails_as_a_whole(client, more, text):
    with pytest.raises(InvalidInput, match=text):
        send(client, json={"instances": ["a"], **more})


@pytest.mark.parametrize("handler", [Upper, AnyParameter])
@pytest.mark.parametrize(
    ("route", "request_"),
    [
        (WireFormat.V1, {"json": {"instances": ["a"], "parameters": {"on_error": "item"}}}),
        (WireFormat.V1, {"json": {"inputs": ["a"], "on_error": "item"}}),
        (WireFormat.PREDICTIONS, {"json": {"inputs": "a", "on_error": "Item"}}),
        (WireFormat.PREDICTIONS, {"data": {"data": "a", "on_error": "item"}}),
        (WireFormat.V2, {"json": {"inputs": TENSORS, "on_error": "item"}}),
        (WireFormat.V2, {"json": {"inputs": TENSORS, "parameters": {"on_error": "item"}}}),
    ],
)
def test_a_misplaced_one_is_told_its_place(handler, route, request_):
    with pytest.raises(RequestError, match='put "on_error" beside "instances"'):
        send(Client(handler), route, **request_)


def test_a_handler_keeps_a_parameter_of_that_name():
    own, body = Client(OwnParameter), {"instances": ["a"], "parameters": {"on_error": "item"}}
    assert send(own, json=body) == {"predictions": ["item"]}
    assert send(own, json={**body, "on_error": "item"}) == {"predictions": ["item"], "errors": []}
    with pytest.raises(InvalidInput, match='own "on_error" under "parameters"'):
        send(own, json={"instances": ["a"], "on_error": "skip"})
    body["parameters"] = {"on_error": "skip"}
    assert send(Client(AnyParameter), json=body) == {"predictions": [{"on_error": "skip"}]}
