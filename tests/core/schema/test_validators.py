import base64
import copy
import enum
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Optional, TypedDict, Union

import numpy as np
import pydantic
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.typing import NDArray

from support.strategies import json_values
from surehand import Handler, InvalidInput
from surehand.core.schema.raw import Form, LooseBytes, LooseText, TensorRow, TextFile
from surehand.core.schema.validators import validator_for
from surehand.testing import Client


class Review(pydantic.BaseModel):
    text: str
    stars: list[int] = []


class Record(TypedDict):
    main: str


@dataclass
class Point:
    x: float
    y: float = 0.0


class Colour(enum.Enum):
    RED = "red"


ROW = TensorRow("FP32", (2,), struct.pack("<2f", 1, 2))
ACCEPTED = [
    (str, "a", "a"),
    (str, b"\xef\xbb\xbfa", "a"),
    (str, "é".encode("utf-16"), "é"),
    (str, TextFile(b"\xe9", "latin-1"), "é"),
    (str, TensorRow("BYTES", (1,), [LooseBytes(b"a")]), "a"),
    (bytes, b"aGk=", b"aGk="),
    (bytes, TextFile(b"aGk="), b"aGk="),
    (bytes, "aGk=", b"hi"),
    (bytes, {"b64": "aGk"}, b"hi"),
    (bytes, "data:image/png;base64,aG\r\nk=\n", b"hi"),
    (bytes, "-_8=", b"\xfb\xff"),
    (bytes, "aGVs bG8h aGk=", b"hello!hi"),
    (bytes, " aGVsbG\n  8h ", b"hello!"),
    (str, "hé".encode("utf-16-le"), "hé"),
    (str, TextFile("一一".encode("utf-16-le"), "utf-16le"), "一一"),
    (dict, Form(a=LooseText("1")), {"a": "1"}),
    (Any, Form(a=LooseText("1")), {"a": "1"}),
    (int, 3.0, 3),
    (int, LooseText(" 3 "), 3),
    (float, 3, 3.0),
    (float, LooseText(".5"), 0.5),
    (bool, LooseText("True"), True),
    (Optional[int], LooseText("null"), None),
    ("int | None", None, None),
    (Union[float, int], 3, 3),
    (Union[str, bytes], b"a", b"a"),
    (Annotated[int, "a note"], 1, 1),
    (Literal["a", 2], LooseText("2"), 2),
    (Colour, "red", Colour.RED),
    (list[float], ROW, [1.0, 2.0]),
    (list[int], np.array([1]), [1]),
    (tuple[str, int], ["a", 1], ("a", 1)),
    (tuple[int, ...], [1, 2], (1, 2)),
    (dict, LooseBytes(b'{"a": 1}'), {"a": 1}),
    (dict[str, int], {"a": LooseText("1")}, {"a": 1}),
    (Record, {"main": "a", "more": 1}, {"main": "a", "more": 1}),
    (Point, {"x": 1}, Point(1.0)),
    (Review, {"text": LooseBytes(b"a"), "stars": ["1"]}, Review(text="a", stars=[1])),
    (
        Any,
        {"a": LooseBytes(b"x"), "b": LooseBytes(b"\xff"), "c": ROW},
        {"a": "x", "b": b"\xff", "c": [1, 2]},
    ),
]


def read(annotation, value):
    return validator_for(annotation, {})(value)


@pytest.mark.parametrize(("annotation", "value", "result"), ACCEPTED)
def test_accepted(annotation, value, result):
    assert read(annotation, value) == result
    assert type(read(annotation, value)) is type(result)


@pytest.mark.parametrize(
    ("annotation", "value", "result"),
    [
        (np.ndarray, [[1, 2]], np.array([[1, 2]])),
        (np.ndarray, ROW, np.array([1, 2], np.float32)),
        (NDArray[np.float32], [1, 2], np.array([1, 2], np.float32)),
        (NDArray[np.uint8], [255.0], np.array([255], np.uint8)),
    ],
)
def test_arrays(annotation, value, result):
    array = read(annotation, value)
    np.testing.assert_array_equal(array, result, strict=True)
    assert array.flags.writeable


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (str, 3, ": expected text, got the number 3"),
        (str, b"\xff", ": expected text, but byte 0 is not valid utf-8"),
        (bytes, "/etc/os-release.", ": expected base64"),
        (bytes, "a plain sentence", ": expected base64"),
        (bytes, "aGk ", ": expected base64, but this text has spaces"),
        (bytes, "cat.png", ': expected base64, but this text has "."'),
        (bytes, "aGké", ': expected base64, but this text has "é"'),
        (str, Form(file=b"a"), ': expected text, got a form with "file". Send one file'),
        (dict, b'{"a": 1,', ": not valid JSON"),
        (dict, b"[{}]", ": expected an object, got a file that holds a list"),
        (int, True, ": expected a whole number, got true"),
        (int, 1.5, ": expected a whole number"),
        (float, "1", ': expected a number, got the text "1"'),
        (float, 10**400, ": expected a number that fits"),
        (dict, TextFile(b"{}"), ": expected an object, got text, which is never parsed"),
        (list[list[int]], [[1], [2, None]], "[1][1]: expected a whole number, got null"),
        (Union[str, Record], {"other": 1}, ': the key "main" is missing'),
        (Union[str, list[str]], 3, ": expected text or a list, got the number 3"),
        (Review, {"text": "a", "stars": ["x"]}, ".stars[0]: Input should be a valid integer"),
        (Literal["a", "b"], "c", ': expected one of "a", "b"'),
        (np.ndarray, [[1], [1, 2]], ": expected an array, but its rows differ"),
        (np.ndarray, "1", ": expected an array of numbers"),
        (np.ndarray, [[1], [None]], "[1][0]: expected a number, got null"),
        (NDArray[np.float32], [1e40], ": expected an array of float32, but some values do not fit"),
        (NDArray[np.uint8], [256], ": expected an array of uint8, but some values do not fit"),
    ],
)
def test_refused_with_the_place_and_the_cause(annotation, value, message):
    def predict(self, items): ...

    predict.__annotations__["items"] = list[annotation]
    with pytest.raises(InvalidInput) as refusal:
        Client(type("Typed", (Handler,), {"predict": predict})).predict([value])
    assert str(refusal.value).startswith("instances[0]" + message)


raw_items = st.one_of(
    json_values,
    st.binary(max_size=8),
    st.text(max_size=8).map(LooseText),
    st.binary(max_size=8).map(TextFile),
)


@given(raw_items)
def test_any_item_is_converted_or_refused_and_never_changed(item):
    original = copy.deepcopy(item)
    for annotation in [np.ndarray, NDArray[np.int8], *(case[0] for case in ACCEPTED)]:
        with suppress(InvalidInput):
            value = read(annotation, item)
            if isinstance(value, (list, dict)):
                value.clear()
    assert item == original


@given(st.binary(max_size=200))
def test_every_spelling_of_base64_gives_the_bytes(content):
    for encode in (base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes):
        assert read(bytes, encode(content).decode()) == content
    assert read(bytes, base64.encodebytes(content).decode().replace("\n", " ")) == content


@given(st.text("a+", max_size=12).map(lambda text: text + "a" * (-len(text) % 4)))
def test_base64_whose_plus_signs_became_spaces_is_never_misread(text):
    # A whole group of them at either end cannot be told from an indent.
    assume(text.count("+") < 4)
    try:
        content = read(bytes, text.replace("+", " "))
    except InvalidInput:
        assert "+" in text
    else:
        assert content == base64.b64decode(text)


class Page(pydantic.BaseModel):
    scans: list[bytes]
    cover: Optional[bytes] = pydantic.Field(None, alias="Cover")
    stamp: pydantic.Base64Bytes = b""


class Book(pydantic.BaseModel):
    page: Page


def test_bytes_in_a_pydantic_model_are_read_like_any_others():
    page = read(
        Book, {"page": {"scans": ["aGk=", b"hi"], "Cover": {"b64": "aGk="}, "stamp": "aGk="}}
    ).page
    with pytest.raises(InvalidInput) as refusal:
        read(Book, {"page": {"scans": ["a.png"]}})
    assert refusal.value.path == ".page.scans[0]"
    assert [*page.scans, page.cover, page.stamp] == [b"hi"] * 4


@dataclass
class Positive:
    number: int

    def __post_init__(self):
        if self.number < 0:
            raise ValueError("greater than 0, please")


class Rated(TypedDict):
    number: Annotated[int, pydantic.Field(gt=0)]


@pytest.mark.parametrize("annotation", [Positive, Rated, dict[str, Optional[pydantic.PositiveInt]]])
def test_a_types_own_checks_are_applied(annotation):
    assert read(annotation, {"number": 1})
    with pytest.raises(InvalidInput, match="greater than 0"):
        read(annotation, {"number": -1})
