import pytest
import torch

from support.huggingface_models import TEXTS, close_to, text_model
from surehand import TextClassifier, TokenClassifier
from surehand.core.acceleration import backends
from surehand.testing import Client

EVEN_SPANS = backends._even_spans


@pytest.mark.parametrize(
    ("starts", "count", "spans"),
    [
        ([0, 60, 80, 100, 120], 2, [(0, 1), (1, 4)]),
        ([0, 40, 80, 120], 3, [(0, 1), (1, 2), (2, 3)]),
        ([0, 40, 80, 120], 2, []),
        ([0, 500], 2, []),
        ([0, 10, 20], 2, []),
        ([0, 100, 200, 300, 400, 500], 6, []),
    ],
)
def test_only_an_even_division_of_enough_rows_is_used(starts, count, spans):
    assert EVEN_SPANS(starts, count) == spans


@pytest.mark.parametrize(
    ("handler", "head"), [(TextClassifier, "Sequence"), (TokenClassifier, "Token")]
)
def test_texts_get_the_same_answers_on_parallel_threads_as_alone(handler, head, monkeypatch):
    divisions = []

    def recording(*arguments):
        divisions.append(EVEN_SPANS(*arguments))
        return divisions[-1]

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    folder = text_model(f"BertFor{head}Classification", num_hidden_layers=2, initializer_range=0.2)
    settings = {"runtime": "onnx", "precision": "int8", "max_batch_cost": 4096}
    client = Client(handler, folder, device="cpu", **settings)
    alone = [client.predict([text])[0] for text in TEXTS]
    monkeypatch.setattr(backends, "_even_spans", recording)
    assert client.predict(TEXTS * 8) == close_to(alone * 8)
    assert len(divisions[0]) == 3
