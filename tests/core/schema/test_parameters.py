from __future__ import annotations

import pytest

from surehand import Handler, InvalidInput
from surehand.testing import Client


class Tunable(Handler):
    def predict(
        self,
        items,
        threshold: float = 0.5,
        top_k: int | None = None,
        loud=False,
        tags: list[str] = (),
    ):
        return [[threshold, top_k, loud, tags]] * len(items)


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ({}, [0.5, None, False, []]),
        (
            {"threshold": "1e-3", "top_k": "3", "loud": "TRUE", "tags": '["a"]'},
            [0.001, 3, True, ["a"]],
        ),
        ({"threshold": 1, "top_k": None, "tags": ["a"]}, [1.0, None, False, ["a"]]),
    ],
)
def test_parameters_are_converted_and_filled(given, seen):
    assert Client(Tunable).predict([0], **given) == [seen]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"treshold": 1}, 'unknown parameter "treshold". Did you mean "threshold"?'),
        ({"zzz": 1}, 'unknown parameter "zzz". The choices are: loud, tags, threshold, top_k.'),
        ({"threshold": "high"}, 'parameters.threshold: expected a number, got the text "high"'),
        ({"tags": ["a", 1]}, "parameters.tags[1]: expected text, got the number 1"),
        ({"loud": 3}, "parameters.loud: expected true or false, got the number 3"),
    ],
)
def test_a_bad_parameter_is_a_400_even_with_no_items(given, message):
    with pytest.raises(InvalidInput) as refusal:
        Client(Tunable).predict([], **given)
    assert str(refusal.value) == message


def test_a_parameter_without_a_default_is_required():
    class Translator(Handler):
        examples = ("hello",)

        def predict(self, items, language: str):
            return [language] * len(items)

    client = Client(Translator)
    assert client.predict([0], language="42") == ["42"]
    with pytest.raises(InvalidInput, match='"language" is required'):
        client.predict([0])


def test_a_hook_with_double_star_takes_the_names_that_no_hook_declares():
    class Open(Handler):
        def predict(self, items, **rest):
            return [rest] * len(items)

        def postprocess(self, answer, known: int = 0):
            return [answer, known]

    assert Client(Open).predict([0], known="1", other=[2]) == [[{"other": [2]}, 1]]


def test_a_name_that_double_star_cannot_take_is_unknown():
    cls = type("Open", (Handler,), {"predict": lambda self, items, **rest: items})
    with pytest.raises(InvalidInput, match='unknown parameter "items"'):
        Client(cls).predict([0], items=1)


def test_text_stays_text_where_text_is_allowed_and_a_change_to_a_list_does_not_last():
    class Greedy(Handler):
        max_batch_size = 1

        def predict(self, items, word: int | str | None = None, stop: list[str] = ()):
            stop.append("more")
            return [[word, stop]]

    assert Client(Greedy).predict([0, 0], word="7", stop=[]) == [["7", ["more"]]] * 2
