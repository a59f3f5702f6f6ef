"""The envelopes, forms and objects that clients put around an item, from body to response."""

import base64
import json
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.bodies import send
from support.strategies import json_values
from surehand import Handler
from surehand.core.protocol.decoding import WireFormat
from surehand.testing import Client, RequestError

FILE = b"\xfb\xff\xbf"
B64 = base64.b64encode(FILE).decode()
UPLOAD = ("a.wav", FILE, "audio/wav")
LABEL = {"label": "a", "score": 1}
GENERATED = {"generated_text": "a", "summary_text": "a", "translation_text": "a"}


class Question(TypedDict):
    question: str
    context: str


class Named(TypedDict):
    inputs: str


class Attachment(TypedDict):
    data: str


@dataclass
class Defaulted:
    inputs: str = ""


class Aliased(pydantic.BaseModel):
    text: str = pydantic.Field(alias="inputs")


def echo(annotation):
    def predict(self, items: list[annotation], k: int = 0):
        return [[item, k] for item in items] if k else items

    return Client(type("Echo", (Handler,), {"predict": predict}))


def refusal(annotation, *route, **request):
    with pytest.raises(RequestError) as raised:
        send(echo(annotation), *route, **request)
    return f"{raised.value.status} {raised.value}"


@pytest.mark.parametrize("route", [WireFormat.PREDICTIONS, WireFormat.V1, WireFormat.V1_OR_V2])
@pytest.mark.parametrize(
    ("annotation", "body", "answer"),
    [
        (str, {"inputs": "a"}, "a"),
        (str, {"inputs": "a", "parameters": {"k": 2}}, ["a", 2]),
        (str, {"inputs": "a", "k": 2, "parameters": None, "stream": False}, ["a", 2]),
        (str, {"inputs": "a", "options": {"wait_for_model": True, "use_cache": False}}, "a"),
        (bytes, {"inputs": B64, "parameters": {}}, {"b64": B64}),
        (bytes, {"inputs": f"data:image/png;base64,{B64}"}, {"b64": B64}),
        (Question, {"inputs": {"question": "a", "context": ""}}, {"question": "a", "context": ""}),
    ],
)
def test_hugging_faces_envelope(route, annotation, body, answer):
    assert send(echo(annotation), route, json=body) == answer


@given(st.lists(json_values, min_size=1, max_size=3), st.integers(0, 1))
@example([{"data": "a"}, {"name": "b"}], 0)
def test_inputs_on_the_v1_route_are_instances(items, k):
    client = echo(Any)
    answer = send(client, WireFormat.V1, json={"inputs": items, "parameters": {"k": k}})
    assert answer == {"predictions": client.predict(items, k=k)}


def test_a_list_of_inputs_gets_a_list_and_tensors_get_tensors():
    assert send(echo(str), json={"inputs": ["a", "b"]}) == ["a", "b"]
    assert send(echo(str), json={"inputs": []}) == []
    tensor = {"name": "predictions", "shape": [1], "datatype": "BYTES", "data": ["a"]}
    assert send(echo(str), json={"inputs": [tensor]})["outputs"] == [tensor]


@pytest.mark.parametrize(
    ("annotation", "answer", "to_one", "to_a_list"),
    [
        (str, LABEL, [[LABEL]], [[LABEL]]),
        (str, [LABEL, LABEL], [[LABEL, LABEL]], [[LABEL, LABEL]]),
        (bytes, [LABEL], [LABEL], [[LABEL]]),
        (str, {"generated_text": "a"}, [GENERATED], [GENERATED]),
        (str, {"sequence": "b", "labels": ["a"], "scores": [1]}, [LABEL], [[LABEL]]),
        (str, [], [], [[]]),
    ],
)
def test_answers_are_nested_as_hugging_face_nests_them(annotation, answer, to_one, to_a_list):
    class Constant(Handler):
        def predict(self, items: list[annotation]):
            return [answer] * len(items)

    assert send(Client(Constant), json={"inputs": B64}) == to_one
    assert send(Client(Constant), json={"inputs": [B64]}) == to_a_list


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ({"inputs": "a", "params": {"k": 1}}, 'unknown parameter "params"'),
        ({"inputs": ["a"], "top_k": 1}, 'unknown parameter "top_k"'),
        ({"inputs": "a", "k": 1, "parameters": {"k": 2}}, '"k" is given twice'),
        ({"inputs": "a", "options": {"k": 1}}, 'unknown option "k"'),
        ({"inputs": "a", "options": [1]}, '"options" as an object'),
        ({"inputs": "a", "stream": True}, "cannot be streamed"),
        ({"inputs": ["a", 1]}, "inputs[1]: expected text"),
        ({"inputs": [{"name": "x", "data": ["a"]}]}, 'input "x" needs "datatype"'),
        ({"inputs": "a", **dict.fromkeys(map(str, range(1001)))}, "413 "),
    ],
)
@pytest.mark.parametrize("route", [WireFormat.PREDICTIONS, WireFormat.V1])
def test_no_field_beside_inputs_is_dropped(route, body, text):
    assert text in refusal(str, route, json=body)


def test_tensorflow_servings_columns_are_not_taken_for_one_item():
    assert "holds columns" in refusal(Any, WireFormat.V1, json={"inputs": {"a": [1, 2]}})


@pytest.mark.parametrize("route", [WireFormat.PREDICTIONS, WireFormat.V1])
def test_a_long_list_of_inputs_is_limited_by_max_items(route):
    class Count(Handler):
        def predict(self, items: list[str]):
            return list(map(len, items))

    client, texts = Client(Count, max_items=10_001), ["a" * 30] * 10_001
    answer = send(client, route, json={"inputs": texts})
    assert answer in ([30] * 10_001, {"predictions": [30] * 10_001})
    endless = json.dumps({"inputs": texts * 2})[:-2] + "never reached"
    with pytest.raises(RequestError, match="max_items is 10,001"):
        send(client, route, content=endless)


@pytest.mark.parametrize(
    ("annotation", "item"),
    [
        (bytes, {"data": B64}),
        (bytes, {"body": B64}),
        (bytes, {"data": {"b64": B64}}),
        (bytes, {"image": {"b64": B64}}),
        (bytes, {"image_bytes": {"b64": B64}}),
        (bytes, {"audio": f"data:audio/wav;base64,{B64}"}),
        (str | bytes, {"image": B64}),
    ],
)
def test_a_file_in_an_object(annotation, item):
    assert send(echo(annotation), json=item) == {"b64": B64}
    assert send(echo(annotation), json={"instances": [item]}) == {"predictions": [{"b64": B64}]}


def test_any_item_may_be_under_data():
    assert echo(str).predict([{"data": "a"}]) == ["a"]
    assert echo(np.ndarray).predict([{"data": [1, 2]}]) == [[1, 2]]


@pytest.mark.parametrize(
    ("annotation", "item", "text"),
    [
        (bytes, {"data": B64, "target": 0}, 'got an object with "data", "target"'),
        (bytes, {"data": "/etc/hosts.txt"}, "never opened"),
        (str, {"image": B64}, "expected text"),
    ],
)
def test_an_object_that_is_no_wrapper_is_refused(annotation, item, text):
    assert text in refusal(annotation, json=item)


@pytest.mark.parametrize(
    ("annotation", "item", "answer"),
    [
        *(
            (each, {"inputs": "a"}, None)
            for each in (Any, dict, str | dict, str | Named, Defaulted)
        ),
        (Aliased, {"inputs": "a"}, {"text": "a"}),
        (dict[str, list[int]], {"inputs": [1]}, None),
        (str | bytes | dict[str, Any], {"data": B64}, None),
        (bytes | Attachment, {"data": B64}, None),
    ],
)
def test_a_handler_that_could_take_the_wrapper_gets_it(annotation, item, answer):
    assert send(echo(annotation), json=item) == (answer or item)


@pytest.mark.parametrize(
    ("annotation", "form", "answer"),
    [
        (bytes, {"files": {"file": UPLOAD}}, {"b64": B64}),
        (bytes, {"files": {"file": UPLOAD}, "data": {"k": "2"}}, [{"b64": B64}, 2]),
        (bytes, {"files": {"file": UPLOAD, "k": ("k.json", b"2")}}, [{"b64": B64}, 2]),
        (str, {"files": {"notes": ("a.txt", b"\xef\xbb\xbfa")}}, "a"),
        (str, {"data": {"k": "2", "data": "a"}}, ["a", 2]),
        (
            str,
            {"files": {"file": ("a.json", b'{"instances": ["a"]}')}, "data": {"k": "2"}},
            {"predictions": [["a", 2]]},
        ),
        (Any, {"files": {"file": UPLOAD}}, {"file": {"b64": B64}}),
        (bytes | dict, {"files": {"f": UPLOAD}, "data": {"k": "2"}}, {"f": {"b64": B64}, "k": "2"}),
    ],
)
def test_a_forms_one_file_is_the_item_and_its_fields_are_parameters(annotation, form, answer):
    assert send(echo(annotation), **form) == answer


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ({"files": {"file": UPLOAD}, "data": {"kk": "2"}}, 'Did you mean "k"?'),
        ({"files": {"file": UPLOAD}, "data": {"k": "two"}}, "parameters.k: expected a whole"),
        ({"files": {"a": UPLOAD, "b": UPLOAD}}, "Send one file"),
        ({"files": {"a": UPLOAD}, "data": {"data": B64}}, "Send one file"),
        ({"data": {"file": B64}}, "Send one file"),
    ],
)
def test_no_field_of_a_form_is_dropped(form, text):
    assert text in refusal(bytes, **form)


KEYS = st.sampled_from(["inputs", "parameters", "options", "stream", "data", "image", "b64", "k"])
wrappers = st.recursive(json_values, lambda inner: st.dictionaries(KEYS, inner), max_leaves=4)
CLIENTS = [echo(each) for each in (str, bytes, Question, np.ndarray)]


def test_any_wrapper_is_answered_or_gets_a_4xx():
    statuses = set()

    @given(st.dictionaries(KEYS, wrappers), st.sampled_from(WireFormat))
    @example({"inputs": {"data": "a"}}, WireFormat.V1)
    def ask(body, route):
        for client in CLIENTS:
            try:
                send(client, route, content=json.dumps(body))
                statuses.add(200)
            except RequestError as error:
                statuses.add(error.status)

    ask()
    assert statuses == {200, 400}
