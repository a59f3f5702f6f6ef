"""A published schema tells the truth about what a handler accepts and what it answers."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import json
import math
import pickle
import tracemalloc
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from numpy.typing import NDArray
from PIL import Image

from surehand import Handler, Request
from surehand.core.errors import InvalidInput
from surehand.core.protocol.messages import dump_json
from surehand.core.protocol.v2 import outputs_of
from surehand.core.response import Response
from surehand.core.schema.answers import to_jsonable
from surehand.core.schema.model_schema import model_schema_of
from surehand.core.schema.signature import Signature


class Colour(enum.Enum):
    RED = "red"
    ONE = 1.0


class Label(TypedDict):
    label: str
    score: float


class Tagged(TypedDict, total=False):
    a: list[int]
    b: bytes


@dataclasses.dataclass
class Point:
    a: int
    b: Colour = Colour.RED


@dataclasses.dataclass
class Chain:
    rest: Chain | None


class Tree(pydantic.BaseModel):
    a: int = pydantic.Field(ge=0)
    file: bytes = pydantic.Field(b"", alias="b")
    c: list[Tree] = []


def named_alike(kind):
    inner = pydantic.create_model("Inner", a=(kind, ...))
    return pydantic.create_model("Outer", a=(inner, ...))


class Price(pydantic.BaseModel):
    amount: decimal.Decimal = pydantic.Field(serialization_alias="Amount")
    hidden: int = pydantic.Field(0, exclude=True)
    as_text: Annotated[int, pydantic.PlainSerializer(str)] = 1


class Pair(NamedTuple):
    a: int


def handler_of(item=Any, answer=Any, examples=()):
    def predict(self, items):
        return items

    predict.__annotations__ = {"items": list[item], "return": list[answer]}
    return type("Made", (Handler,), {"predict": predict, "examples": examples})


def schema_of(cls, answers=(), withheld=frozenset()):
    schema = model_schema_of(cls(), Signature(cls, withheld), list(cls.examples), answers)
    for each in (schema.item, schema.parameters, schema.answer):
        Draft202012Validator.check_schema(each)
    assert pickle.loads(pickle.dumps(schema)) == schema
    return schema


def allows(schema, value):
    return Draft202012Validator(schema).is_valid(value)


# Each type, and values that its schema must allow.
ITEMS = [
    (str, ["", "a"]),
    (int, [1, 2.0]),
    (float, [1, 0.5]),
    (bool | None, [True, None]),
    (bytes, ["YQ==", {"b64": "YWJj"}]),
    (Literal["a", 2], ["a", 2]),
    (Colour, ["red", 1]),
    (list[int | str], [[], [1, "a"]]),
    (tuple[str, int], [["a", 1]]),
    (tuple[int, ...], [[1, 2, 3]]),
    (dict[str, list[bool]], [{"a": [True]}]),
    (Label, [{"label": "a", "score": 1, "more": 2}]),
    (Tagged, [{}, {"a": [1], "b": "YQ=="}]),
    (Point, [{"a": 1}, {"a": 1, "b": "red"}]),
    (Tree, [{"a": 1, "b": "YQ==", "c": [{"a": 0, "c": [{"a": 2}]}]}]),
    (tuple[named_alike(int), named_alike(str)], [[{"a": {"a": 1}}, {"a": {"a": "a"}}]]),
    (Annotated[int, pydantic.Field(gt=0, le=2)], [1, 2]),
    (Annotated[list[bytes], pydantic.Field(max_length=1)], [["YQ=="]]),
    (Annotated[bytes, pydantic.Field(min_length=2, max_length=7)], ["YWJjZA=="]),
    (np.ndarray, [1, [0.5], [[1], [2]]]),
    (NDArray[np.uint8], [[0, 255]]),
    (NDArray[np.float16], [[0.5]]),
]
LEAVES = st.sampled_from([None, True, -1, 0, 1, 2, 2.0, 0.5, 256, 1e6, "", "a", "red", "YQ==", "é"])
VALUES = st.recursive(
    LEAVES,
    lambda each: (
        st.lists(each, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b", "c", "b64", "data"]), each, max_size=2)
    ),
    max_leaves=4,
)


def variants(value, other):
    """Yield the value with each part in turn replaced by `other`, or left out."""
    yield other
    if isinstance(value, dict):
        for key in value:
            yield {name: each for name, each in value.items() if name != key}
            yield from ({**value, key: each} for each in variants(value[key], other))
    elif isinstance(value, list):
        yield from ([*value, other], value[1:])
        for at, element in enumerate(value):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in variants(element, other))


@pytest.mark.parametrize(("annotation", "valid"), ITEMS, ids=lambda each: str(each)[:30])
def test_what_the_schema_allows_the_validator_accepts(annotation, valid):
    cls = handler_of(annotation)
    schema, validate = Draft202012Validator(schema_of(cls).item), Signature(cls).validate_item
    assert all(map(schema.is_valid, valid))

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(LEAVES | VALUES)
    def check(other):
        near = [each for value in valid for each in variants(value, other)]
        for value in filter(schema.is_valid, valid + near):
            try:
                validate(value)
            except InvalidInput as error:
                if "rows differ in length" not in str(error):  # JSON Schema cannot say this.
                    raise

    check()


@pytest.mark.parametrize(
    ("annotation", "answer", "other"),
    [
        (float, math.nan, "a"),
        (bytes, b"\xff", "/w=="),
        (Label, {"label": "a", "score": np.float32(0.5)}, {"label": "a"}),
        (Label | list[Label], [], [1]),
        (Point, Point(1), {"a": 1}),
        (Chain, Chain(Chain(None)), {"rest": {"rest": 1}}),
        (Tree, Tree(a=1, b=b"a", c=[Tree(a=2)]), {"a": 1, "b": "YQ==", "c": []}),
        (Price, Price(amount="1.5"), {"amount": "1.5", "as_text": "1"}),
        (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1]), {"root": [1]}),
        (NDArray[np.float32], np.array([[math.inf, 1]], np.float32), ["a"]),
        (dict[int, set[Colour]], {1: {Colour.RED}}, {"1": ["blue"]}),
        (tuple[datetime.date, np.int8], (datetime.date.min, np.int8(1)), [1, 1]),
        (Response, Response(b"a", content_type="text/csv"), {"b64": ""}),
        (Image.Image, Image.new("L", (1, 1)), {"b64": ""}),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_answer_fits_its_schema_as_it_is_sent(annotation, answer, other):
    schema = schema_of(handler_of(answer=annotation)).answer
    assert allows(schema, json.loads(dump_json(to_jsonable(answer))))
    assert not allows(schema, other)


@pytest.mark.parametrize("annotation", ["NotImported", "1 +", Pair, object, [1], np.ndarray])
def test_an_answer_that_is_not_understood_may_be_anything(annotation):
    assert schema_of(handler_of(answer=annotation)).answer == {}


def test_records_that_all_hold_each_other_are_each_described_at_most_twice():
    records = [dataclasses.make_dataclass(f"Node{n}", list("abcdef")) for n in range(6)]
    for record in records:
        for field, other in zip(dataclasses.fields(record), records, strict=True):
            field.type = other | None
    schema = schema_of(handler_of(answer=records[0])).answer
    assert json.dumps(schema).count('"title"') <= 12


def test_a_record_that_is_used_many_times_is_not_repeated():
    record, value = Label, {"label": "a", "score": 1}
    for _ in range(6):
        record, value = TypedDict("Pair", {"a": record, "b": record}), {"a": value, "b": value}
    schema = schema_of(handler_of(record)).item
    assert json.dumps(schema).count('"score": {') <= 2
    assert allows(schema, value)
    assert not allows(schema, json.loads(json.dumps(value).replace("1", '"1"')))


@dataclasses.dataclass
class Item:
    size: int = None
    name: str | None = None


def test_a_default_that_a_request_cannot_send_is_left_out():
    class Model(Handler):
        def predict(self, items: list[Item], limit: int = "auto", top_k: int = 1):
            return items

    schema = schema_of(Model)
    fields = {**schema.item["properties"], **schema.parameters["properties"]}
    assert [name for name, each in fields.items() if "default" in each] == ["name", "top_k"]


def test_the_docstring_that_dataclasses_makes_up_is_not_published():
    @dataclasses.dataclass
    class Model(handler_of()):
        token: str = "secret"

    assert "secret" in Model.__doc__
    assert schema_of(Model).description == ""


def test_a_large_example_is_left_out_without_being_written_as_json():
    cls = handler_of(np.ndarray, examples=[np.zeros(500_000, np.uint8)])
    tracemalloc.start()
    try:
        schema = model_schema_of(cls(), Signature(cls), cls.examples)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert "examples" not in schema.item


def test_keys_that_are_data_do_not_become_tensors():
    counts = {f"word{n}": 1 for n in range(1001)}
    schema = schema_of(handler_of(dict, dict, [counts]), [counts])
    assert (brief(schema.inputs), schema.outputs) == ([("input", "JSON", [])], [])


def test_an_output_that_may_be_null_is_listed():
    class Noted(TypedDict):
        note: str | None

    for answers in ([], [{"note": None}]):
        assert brief(schema_of(handler_of(answer=Noted), answers).outputs) == [
            ("note", "BYTES", [])
        ]


def test_the_front_end_needs_none_of_the_handlers_classes():
    key = enum.Enum("Key", {"A": "a"}, type=str).A  # pickle cannot import this class.
    record = TypedDict("Record", {key: int}, total=False)
    assert list(schema_of(handler_of(record, record)).item["properties"]) == ["a"]


def test_a_model_whose_own_schema_fails_is_still_served():
    class Odd(pydantic.BaseModel):
        model_config = pydantic.ConfigDict(json_schema_extra=lambda schema: 1 / 0)

    assert schema_of(handler_of(Odd)).item == {}


def test_parameters():
    class Model(Handler):
        """First line.

        More.
        """

        def preprocess(self, text: str, request: Request, language: str, size: float = 1):
            return text

        def predict(self, texts, size: int = 2, colour: Colour = Colour.RED, limit: int = None):  # noqa: RUF013
            return texts

    schema = schema_of(Model)
    assert schema.description == "First line.\n\nMore."
    assert schema.parameters == {
        "type": "object",
        "required": ["language"],
        "additionalProperties": False,
        "properties": {
            "language": {"type": "string"},
            "size": {"allOf": [{"type": "number"}, {"type": "integer"}]},
            "colour": {"enum": ["red", 1.0], "default": "red"},
            "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
        },
    }


def test_kwargs_take_any_name_but_those_of_the_hooks_arguments():
    class Model(Handler):
        def predict(self, texts, requests: list[Request], **more):
            return texts

    schema = schema_of(Model)
    assert schema.description == ""
    assert allows(schema.parameters, {"any": 1})
    assert not any(allows(schema.parameters, {name: 1}) for name in ("texts", "requests", "self"))


def test_a_withheld_parameter_is_not_published():
    from surehand import TextClassifier

    parameters = schema_of(TextClassifier, withheld=frozenset({"top_k"})).parameters
    assert list(parameters["properties"]) == ["function_to_apply"]


def test_only_the_first_short_examples_are_published_and_never_a_file():
    examples = ["a" * 5000, b"private", "a", np.str_("b"), "c", "d"]
    assert schema_of(handler_of(str | bytes, examples=examples)).item["examples"] == ["a", "b", "c"]


AS_JSON = {"content_type": "application/json"}


def brief(tensors):
    return [
        (each["name"], "JSON" if "parameters" in each else each["datatype"], each["shape"][1:])
        for each in tensors
    ]


@pytest.mark.parametrize(
    ("annotation", "examples", "inputs"),
    [
        (str, [], [("input", "BYTES", [])]),
        (bytes, [b"a"], [("input", "BYTES", [])]),
        (Any, [], [("input", "BYTES", [])]),
        (Any, [[1, 2.5]], [("input", "FP64", [2])]),
        (Any, [{"a": 1, "b": "b"}], [("a", "INT64", []), ("b", "BYTES", [])]),
        (Any, [{"a": {}}], []),
        (float | None, [1], [("input", "FP64", [])]),
        (list[int], [[1]], [("input", "INT64", [-1])]),
        (list, [], [("input", "JSON", [])]),
        (str | tuple[str, str], [["a", "b"]], [("input", "BYTES", [2])]),
        (tuple[str, int], [], [("input", "JSON", [])]),
        (np.ndarray, [], [("input", "FP64", [-1])]),
        (NDArray[np.float32], [np.ones((2, 3))], [("input", "FP32", [2, 3])]),
        (Label, [], [("label", "BYTES", []), ("score", "FP64", [])]),
        (Tree, [], [("input", "JSON", [])]),
        (dict, [], [("input", "JSON", [])]),
    ],
    ids=str,
)
def test_v2_inputs(annotation, examples, inputs):
    assert brief(schema_of(handler_of(annotation, examples=examples)).inputs) == inputs


@pytest.mark.parametrize(
    ("annotation", "answer", "needs_example"),
    [
        (str, "a", False),
        (bytes, b"a", False),
        (float, 1, False),
        (Response, Response(b"a"), False),
        (int | float, 1, False),
        (list[list[float]], [[np.float32(1)]], False),
        (NDArray[np.float32], np.ones(3, np.float32), False),
        (Label, {"label": "a", "score": np.float32(1)}, False),
        (list[Label], [{"label": "a", "score": 1}], False),
        (Label | list[Label], {"label": "a", "score": 0.5}, True),
        (Any, np.ones((2, 3), np.int8), True),
        (dict, {"a": [1.5], "b": {"c": 1}}, True),
    ],
    ids=str,
)
def test_v2_outputs_are_those_that_are_sent(annotation, answer, needs_example):
    cls, answers = handler_of(answer=annotation), [to_jsonable(answer)]
    sent = [
        (
            each.name,
            "JSON" if each.parameters == AS_JSON else each.datatype,
            [-1] * len(each.shape[1:]),
        )
        for each in outputs_of(answers, Signature(cls).interface.outputs)
    ]
    assert brief(schema_of(cls, answers).outputs) == sent
    assert brief(schema_of(cls).outputs) == ([] if needs_example else sent)
