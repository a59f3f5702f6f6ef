import copy
import logging

import pytest
import torch

from support.huggingface_models import TEXTS, close_to, pipeline, text_model
from support.servers import at_once
from surehand import TextClassifier, TokenClassifier
from surehand.core.acceleration import attention, encoders, packed_linear
from surehand.testing import Client, SetupError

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


def test_freed_memory_is_returned_now_and_then(monkeypatch):
    client, trims = Client(TextClassifier, text_model(BERT), device="cpu"), []
    monkeypatch.setattr(encoders, "trim_heap", lambda: trims.append(packed_linear.trim_heap()))
    for _ in range(64):
        client.predict(TEXTS[:1])
    assert len(trims) == 2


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
    monkeypatch.setattr(attention, "MASKED", 0.0)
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


def drop_a_layer(model):
    model.bert.encoder.layer = model.bert.encoder.layer[:1]


def hook_a_block(model):
    model.bert.encoder.layer[0].output.register_forward_hook(lambda *call: call[-1] * 2)


def pool_every_token(model):
    model.bert.pooler.forward = lambda hidden: hidden[:, 0] + hidden[:, 1:2].sum(1)


def mask_rows_after_a_pass(model):
    with torch.no_grad():
        model(input_ids=torch.ones(1, 3).long(), attention_mask=torch.ones(1, 3).long())
    model.bert.encoder.layer[0].intermediate.dense.weight.data[64:] = 0


def changed_by(change):
    class Changed(TextClassifier):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            change(model)
            return model

    return Changed


@pytest.mark.parametrize(
    "change", [drop_a_layer, hook_a_block, pool_every_token, mask_rows_after_a_pass]
)
def test_what_a_subclass_does_to_the_model_in_load_counts(change, monkeypatch):
    monkeypatch.setattr(packed_linear, "_packing_is_faster", lambda *_: True)
    monkeypatch.setattr(packed_linear, "MIN_PACKED_WEIGHTS", 1)
    folder = text_model(BERT, num_hidden_layers=2, initializer_range=0.2, intermediate_size=128)
    library = copy.copy(pipeline("text-classification", folder))
    library.model = copy.deepcopy(library.model)
    change(library.model)
    assert Client(changed_by(change), folder).predict(TEXTS) == close_to(library(TEXTS))


def test_a_change_that_a_prepared_copy_would_miss_is_an_error():
    folder = text_model(BERT, num_hidden_layers=2, initializer_range=0.2)
    with pytest.raises(SetupError, match="changed the model after"):
        Client(changed_by(drop_a_layer), folder, precision="int8")


def test_a_handlers_own_threads_may_call_the_model_at_once():
    model = Client(TextClassifier, text_model(BERT, initializer_range=0.2)).handler.model

    @torch.no_grad()
    def logits(token):
        ids = torch.full((1, 4), token)
        return [model(input_ids=ids, attention_mask=ids * 0 + 1).logits.tolist() for _ in range(60)]

    assert at_once(logits, range(4, 10)) == [logits(token) for token in range(4, 10)]
