import logging

import pytest
import torch

from support.huggingface_models import TEXTS, close_to, pipeline, text_model
from surehand import TextClassifier, TokenClassifier
from surehand.runtimes import unpadded
from surehand.testing import Client

BERT = "BertForSequenceClassification"
ITEMS = [*TEXTS, {"text": "a good film", "text_pair": "it was not"}]


def alone(folder):
    return close_to([pipeline("text-classification", folder)([x], top_k=None)[0] for x in ITEMS])


def rows_seen_by(layer):
    rows = []
    layer.register_forward_pre_hook(lambda _, given: rows.append(given[0].shape[:-1].numel()))
    return rows


@pytest.mark.parametrize(
    "family", ["Bert", "DistilBert", "Roberta", "XLMRoberta", "Camembert", "Electra"]
)
def test_only_real_tokens_are_computed_and_the_last_layer_only_for_the_first(family):
    folder = text_model(f"{family}ForSequenceClassification", num_hidden_layers=2)
    client = Client(TextClassifier, folder)
    assert client.predict(ITEMS, top_k=None) == alone(folder)
    names = ("intermediate.dense", "lin1")
    layers = [part for name, part in client.handler.model.named_modules() if name.endswith(names)]
    first, last = map(rows_seen_by, layers)
    client.predict(TEXTS)
    assert first == [sum(map(len, client.handler.tokenizer(TEXTS)["input_ids"]))]
    assert last == [len(TEXTS)]


def test_a_token_classifier_keeps_every_row():
    folder = text_model("BertForTokenClassification", num_hidden_layers=2)
    client = Client(TokenClassifier, folder)
    assert client.predict(TEXTS) == close_to(pipeline("token-classification", folder)(TEXTS))
    rows = rows_seen_by(client.handler.model.bert.encoder.layer[-1].output.dense)
    client.predict(TEXTS)
    assert rows == [sum(map(len, client.handler.tokenizer(TEXTS)["input_ids"]))]


def test_it_steps_aside_for_a_decoder(caplog):
    folder = text_model(BERT, is_decoder=True)
    with caplog.at_level(logging.INFO, "surehand"):
        assert Client(TextClassifier, folder).predict(ITEMS, top_k=None) == alone(folder)
    assert "Computing on padding too: it is a decoder" in caplog.text


def test_it_steps_aside_where_its_answers_would_differ(caplog, monkeypatch):
    monkeypatch.setattr(unpadded, "_MASKED", 0.0)
    folder = text_model(BERT)
    with caplog.at_level(logging.INFO, "surehand"):
        assert Client(TextClassifier, folder).predict(ITEMS, top_k=None) == alone(folder)
    assert "the answers would differ" in caplog.text


def test_a_subclass_can_still_ask_the_model_for_more():
    handler = Client(TextClassifier, text_model(BERT)).handler
    inputs = handler.tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.inference_mode():
        states = handler.model(**inputs, output_hidden_states=True).hidden_states[-1]
        torch.testing.assert_close(handler.model.bert(**inputs).last_hidden_state, states)
    assert states.shape[:2] == inputs["input_ids"].shape
    assert handler.model(**inputs).logits.requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["native", "float16"])
def test_on_a_gpu(precision):
    folder = text_model(BERT, initializer_range=0.1)
    client = Client(TextClassifier, folder, device="cuda", precision=precision)
    expected = [each["score"] for each in pipeline("text-classification", folder)(TEXTS)]
    assert [each["score"] for each in client.predict(TEXTS)] == pytest.approx(expected, abs=0.01)
