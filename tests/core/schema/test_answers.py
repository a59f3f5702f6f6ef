import collections
import datetime
import enum
import json
import pickle
from dataclasses import dataclass

import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given

from support.strategies import any_text, json_values
from surehand import Handler
from surehand.core.protocol.messages import dump_json
from surehand.core.schema.answers import to_jsonable
from surehand.testing import Client, RequestError


@dataclass
class Box:
    score: object


class Scored(pydantic.BaseModel):
    score: float


class Word(str, enum.Enum):
    YES = "yes"


def strict_loads(content):
    return json.loads(content.decode(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("answer", "sent"),
    [
        (np.float32(0.5), 0.5),
        (np.bool_(True), True),
        (np.array([[1, 2]], np.uint8), [[1, 2]]),
        (np.array(["a"]), ["a"]),
        (np.array([{"a": np.int64(1)}], object), [{"a": 1}]),
        (np.array([np.nan, np.inf, 1], np.float16), [None, None, 1]),
        (np.longdouble(0.5), 0.5),
        (torch.ones(2, requires_grad=True) * 2, [2, 2]),
        (torch.tensor(0.5, dtype=torch.bfloat16), 0.5),
        ({"a": (float("nan"), b"hi")}, {"a": [None, {"b64": "aGk="}]}),
        ({1: 1, np.int64(2): 2, None: 3, Word.YES: 4}, {"1": 1, "2": 2, "null": 3, "yes": 4}),
        (Box(torch.tensor([1])), {"score": [1]}),
        (Scored(score=float("-inf")), {"score": None}),
        (collections.namedtuple("Pair", "a b")(1, {2}), {"a": 1, "b": [2]}),
        (collections.Counter("a"), {"a": 1}),
        (datetime.date(2024, 1, 2), "2024-01-02"),
        ("é\u2028😀\\\ud800", "é\u2028😀\\\ud800"),
    ],
)
def test_answers_become_strict_json(answer, sent):
    assert strict_loads(dump_json(pickle.loads(pickle.dumps(to_jsonable(answer))))) == sent


@given(json_values | any_text)
def test_json_values_and_any_unicode_come_back(value):
    assert strict_loads(dump_json(to_jsonable(value))) == json.loads(json.dumps(value))


def circular():
    answer = []
    answer.append(answer)
    return answer


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (object(), "type object"),
        (1j, "type complex"),
        (circular(), "holds itself"),
        ({(1,): 1}, "tuple as a key"),
        (10**5000, "cannot be written"),
    ],
    ids=["object", "complex", "circular", "key", "digits"],
)
def test_what_json_cannot_carry_is_named(answer, said):
    cls = type("Odd", (Handler,), {"predict": lambda self, items: [answer]})
    with pytest.raises(RequestError, match=said):
        Client(cls).predict([0])


@pytest.mark.parametrize("buffer", [np.zeros((1, 1)), torch.zeros(1, 1)])
def test_a_reused_output_buffer_does_not_change_earlier_answers(buffer):
    class Thrifty(Handler):
        max_batch_size = 1

        def predict(self, items):
            buffer[0, 0] = items[0]
            return buffer

    assert Client(Thrifty).predict([1, 2]) == [[1], [2]]
