"""Loading with a `device_map`, for which this environment has the accelerate package."""

import pytest

from support.huggingface_models import TEXTS, text_model
from support.precisions import load_directly
from surehand import AnyPipeline, Embedder, TextClassifier, TextGenerator
from surehand.testing import Client


@pytest.mark.parametrize(
    ("handler", "architecture", "item", "parameters"),
    [
        (TextClassifier, "BertForSequenceClassification", TEXTS[0], {}),
        (TextGenerator, "GPT2LMHeadModel", TEXTS[0], {"max_new_tokens": 2}),
        (AnyPipeline, "BertForMaskedLM", "a [MASK] film", {}),
        (Embedder, "BertModel", TEXTS[0], {}),
    ],
)
def test_it_keeps_the_answers(handler, architecture, item, parameters, monkeypatch):
    folder = text_model(architecture)
    expected = Client(handler, folder, device="cpu").predict([item], **parameters)
    target, loads = load_directly("cpu", monkeypatch)
    assert Client(handler, folder, device="cpu").predict([item], **parameters) == expected
    assert loads == [({"": target}, {"cpu"})]
