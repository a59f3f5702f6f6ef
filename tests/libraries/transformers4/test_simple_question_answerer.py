"""`SimpleQuestionAnswerer`, compared with SimpleTransformers' own answers on transformers 4."""

import pytest

from support.simple_models import (
    BAD_TEXTS,
    assert_refused,
    handler_in,
    predict_alone,
    pretrained,
    sentences,
    trained,
)
from surehand import SimpleQuestionAnswerer
from surehand.models.catalog import choose
from surehand.testing import Client, RequestError, SetupError

CONTEXTS = [*sentences(3, 12, 25, 60, 150), "Ada  wrote\nher notes. Rains in London?"]
ITEMS = [
    {"question": question, "context": context}
    for question, context in zip(sentences(2, 3, 4, 5, 40, 3, seed=1), CONTEXTS)
]


@pytest.fixture(scope="module")
def model():
    start = pretrained("bert", "ForQuestionAnswering")
    return trained("QuestionAnsweringModel", "auto", start, doc_stride=12, max_query_length=8)


@pytest.fixture(scope="module")
def client(model):
    return Client(SimpleQuestionAnswerer, model[1])


def test_the_folder_is_recognised(model):
    assert choose(model[1], "it").class_name == "SimpleQuestionAnswerer"


def test_answers_are_the_library_s_for_each_question_alone(model, client, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        patch.setattr("os.fork", lambda: pytest.fail("it forked"))
        capfd.readouterr()
        ranked, best = client.predict(ITEMS, top_k=30), client.predict(ITEMS)
        assert capfd.readouterr() == ("", "")
    assert best == [answers[0] for answers in ranked] == client.predict(ITEMS, top_k=1)
    for item, answers in zip(ITEMS, ranked, strict=True):
        asked = {"context": item["context"], "qas": [{"id": 0, "question": item["question"]}]}
        (texts,), (scores,) = predict_alone(model[0], [asked])
        listed = answers[:-1]  # The wrapper drops its last candidate.
        assert listed
        assert [each["answer"] for each in listed] == texts["answer"]
        assert [each["score"] for each in listed] == pytest.approx(scores["probability"], abs=1e-4)
        for each in answers:
            assert item["context"][each["start"] : each["end"]].split() == each["answer"].split()


def test_with_no_span_to_offer_the_answer_is_empty(client):
    reading = client.handler.preprocess({"question": "what", "context": "/etc/hosts"})
    (feature,) = reading.features
    logits = [-9.0 * (token in feature.token_to_orig_map) for token in range(32)]
    answers = client.handler._answers(reading, [(logits, logits)])
    assert [each["answer"] for each in answers] == [""]


def test_a_repeated_answer_is_placed_where_the_model_found_it(client):
    reading = client.handler.preprocess({"question": "what", "context": "rain wind rain wind rain"})
    (feature,) = reading.features
    (third_word,) = (token for token, word in feature.token_to_orig_map.items() if word == 2)
    logits = [9.0 * (token == third_word) for token in range(len(feature.input_ids))]
    best = client.handler._answers(reading, [(logits, logits)])[0]
    assert (best["answer"], best["start"], best["end"]) == ("rain", 10, 14)


@pytest.mark.parametrize("key", ["question", "context"])
def test_bad_text_is_refused(client, key):
    for text, reason in [*BAD_TEXTS, ("\u200b", "must each hold a word")]:
        assert_refused(client, {**ITEMS[0], key: text}, reason)


def test_other_bad_items_are_refused(client):
    assert_refused(client, {"question": "who"}, '"context" is missing')
    assert_refused(client, {"question": "who", "context": "rain " * 2000}, "max_windows")
    assert_refused(client, ITEMS[0], "top_k", top_k=0)


def test_a_type_that_the_library_cannot_run_names_the_cure(model):
    with pytest.raises(SetupError, match=r"surehand\.QuestionAnswerer"):
        Client(SimpleQuestionAnswerer, model[1], options={"model_type": "bert"})


def test_the_file_skips_the_empty_answer(model, client):
    guesses = Client(handler_in("simple_question_answerer.py"), model[1]).predict(ITEMS, top_k=30)
    every = client.predict(ITEMS, top_k=30)
    assert guesses == [[each for each in answers if each["answer"]] for answers in every] != every


def test_a_parameter_inside_an_item_is_refused(model):
    with pytest.raises(RequestError, match="no effect inside an item"):
        Client(SimpleQuestionAnswerer, model[1]).predict([{**ITEMS[0], "parameters": {}}])
