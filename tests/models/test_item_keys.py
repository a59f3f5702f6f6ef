import pytest

from support.huggingface_models import refusal, text_model
from support.simple_models import pretrained
from surehand import QuestionAnswerer, SimpleClassifier, TextClassifier
from surehand.testing import Client


@pytest.fixture(scope="module")
def folder():
    return text_model("BertForSequenceClassification")


@pytest.fixture(scope="module")
def client(folder):
    return Client(TextClassifier, folder)


def test_a_records_other_keys_are_ignored(client):
    others = {"id": 7, "label": 1, "text_id": "a", "text_lang": "en", "title": "bad"}
    others |= dict.fromkeys(("text_ar", "text_parsed", "pair", "text_target"), "bad")
    assert client.predict([{"text": "good", **others}]) == client.predict(["good"])


@pytest.mark.parametrize("key", ["txt_pair", "textPair", "text-pair", "TEXT_PAIR", "text_b"])
def test_a_misspelt_key_is_refused(client, key):
    assert 'Did you mean "text_pair"' in refusal(client, {"text": "good", key: "bad"})


@pytest.mark.parametrize("key", ["top_k", "parameters"])
def test_a_parameter_inside_an_item_is_refused(client, key):
    assert f'"{key}" has no effect inside an item' in refusal(client, {"text": "good", key: 2})


def test_a_question_may_have_an_id_but_no_parameter():
    client = Client(QuestionAnswerer, text_model("BertForQuestionAnswering"))
    item = {"question": "who sang?", "context": "ada sang in london"}
    assert client.predict([{**item, "id": "q1"}]) == client.predict([item])
    assert "no effect inside an item" in refusal(client, {**item, "top_k": 2})


def test_a_parameter_of_a_subclass_may_also_be_a_records_key(client, folder):
    class Tagged(TextClassifier):
        def postprocess(self, scores, source: str = ""):
            return super().postprocess(scores)

    answers = Client(Tagged, folder).predict([{"text": "good", "source": "web"}])
    assert answers == client.predict(["good"])


def test_a_subclass_may_read_keys_of_its_own(client, folder):
    class Joining(TextClassifier):
        def preprocess(self, item: dict):
            return super().preprocess({**item, "text": item["text"] + item["text_b"]})

        examples = ()

    answers = Client(Joining, folder).predict([{"text": "good ", "text_b": "film"}])
    assert answers == client.predict(["good film"])


def test_a_simpletransformers_record_does_not_lose_a_misspelt_pair():
    client = Client(SimpleClassifier, pretrained("bert", "ForSequenceClassification"))
    assert 'Did you mean "text_pair"' in refusal(client, {"text": "rain", "txt_pair": "wind"})
