import pytest

from support.huggingface_models import (
    POSITIONS,
    TEXTS,
    close_to,
    example_handler,
    pipeline,
    record_passes,
    refusal,
    text_model,
    tokenizer,
)
from surehand import TextClassifier
from surehand.testing import Client

BERT = "BertForSequenceClassification"
ITEMS = [*TEXTS, {"text": "a good film", "text_pair": "it was not"}, "good [SEP] bad"]


@pytest.fixture(scope="module")
def folder():
    return text_model(BERT, num_labels=3)


@pytest.fixture(scope="module")
def client(folder):
    return Client(TextClassifier, folder)


def alone(folder, items, **parameters):
    classify = pipeline("text-classification", folder)
    return close_to([classify([item], **parameters)[0] for item in items])


@pytest.mark.parametrize(
    ("architecture", "settings", "shares_a_pass"),
    [
        (BERT, {"num_labels": 3}, True),
        (BERT, {"num_labels": 1}, True),
        (BERT, {"num_labels": 1, "problem_type": "regression"}, True),
        (BERT, {"num_labels": 3, "problem_type": "multi_label_classification"}, True),
        ("GPT2ForSequenceClassification", {}, True),
        ("GPT2ForSequenceClassification", {"pad_token_id": None}, False),
        ("BartForSequenceClassification", {}, True),
        ("XLNetForSequenceClassification", {}, False),
        ("ConvBertForSequenceClassification", {}, False),
    ],
)
def test_a_text_gets_the_answer_it_would_get_alone(architecture, settings, shares_a_pass):
    folder = text_model(architecture, **settings)
    client = Client(TextClassifier, folder)
    assert client.predict(ITEMS, top_k=None) == alone(folder, ITEMS, top_k=None)
    passes = record_passes(client.handler.model)
    assert client.predict(TEXTS) == alone(folder, TEXTS)
    assert passes == ([len(TEXTS)] if shares_a_pass else [1] * len(TEXTS))


@pytest.mark.parametrize(
    "parameters",
    [
        {"top_k": 1},
        {"top_k": 2},
        {"top_k": 9},
        *({"function_to_apply": f} for f in ("sigmoid", "none")),
    ],
)
def test_parameters_act_as_in_the_pipeline(client, folder, parameters):
    assert client.predict(ITEMS, **parameters) == alone(folder, ITEMS, **parameters)


def test_empty_and_long_texts_are_answered_as_the_truncating_pipeline_does(client, folder):
    texts = ["", "good film " * 5000, {"text": "bad " * 99, "text_pair": "good " * 99}]
    assert client.predict(texts) == alone(folder, texts, truncation=True)


def test_roberta_reads_fewer_tokens_than_it_has_positions():
    folder = text_model("RobertaForSequenceClassification", tokenizer(limit=None))
    texts = ["good film " * POSITIONS]
    expected = alone(folder, texts, truncation=True, max_length=POSITIONS - 1)
    assert Client(TextClassifier, folder).predict(texts) == expected


def test_max_length_cuts_a_text_shorter(folder):
    client = Client(TextClassifier, folder, options={"max_length": 5})
    assert client.predict(["a bad film but good"]) == alone(folder, ["a bad film"])


@pytest.mark.parametrize(
    ("item", "parameters", "message"),
    [
        (None, {}, "got null"),
        (["a", "b", "c"], {}, "2"),
        ({"text_pair": "a"}, {}, '"text" is missing'),
        ("a\ud800", {}, "surrogate"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"function_to_apply": "relu"}, "softmax"),
    ],
)
def test_bad_requests_are_refused(client, item, parameters, message):
    assert message in refusal(client, item, **parameters)


def test_a_decoder_refuses_a_text_of_no_tokens():
    client = Client(TextClassifier, text_model("GPT2ForSequenceClassification"))
    assert "empty" in refusal(client, "")


def test_the_example_handler_admits_doubt(folder):
    client = Client(example_handler("text_classifier"), folder)
    assert client.predict(TEXTS) == alone(folder, TEXTS)
    assert client.predict(["good"], min_score=1.1)[0]["label"] == "unsure"
    assert client.predict(["good"], min_score=1.1, top_k=2) == [[]]


def test_a_pair_may_be_a_list_and_a_text_may_be_a_record(client, folder):
    expected = alone(folder, [{"text": "a good film", "text_pair": "it was not"}, {"text": "bad"}])
    assert client.predict([["a good film", "it was not"], {"text": "bad"}]) == expected
