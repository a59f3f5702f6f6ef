from pathlib import Path

import pytest
import transformers

from support.huggingface_models import (
    POSITIONS,
    TEXTS,
    close_to,
    example_handler,
    pipeline,
    record_passes,
    refusal,
    text_model,
)
from surehand import TokenClassifier
from surehand.testing import Client

LABELS = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))}
ITEMS = [*TEXTS, "", "Zoë 😀 wrote [SEP] twice"]
LONG = " ".join(TEXTS * 6)


@pytest.fixture(scope="module")
def folder():
    return text_model("BertForTokenClassification", **LABELS)


@pytest.fixture(scope="module")
def client(folder):
    return Client(TokenClassifier, folder)


def alone(folder, texts, **parameters):
    found = [pipeline("token-classification", folder)(text, **parameters) for text in texts]
    assert any(found)
    return close_to(found)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"ignore_labels": []},
        {"ignore_labels": ["PER"], "aggregation_strategy": "simple"},
        *({"aggregation_strategy": name} for name in ("simple", "first", "average", "max")),
        {"aggregation_strategy": "first", "stride": 8},
    ],
)
def test_a_text_gets_the_entities_it_would_get_alone(client, folder, parameters):
    texts = [*ITEMS, LONG]
    assert client.predict(texts, **parameters) == alone(folder, texts, **parameters)


def test_only_a_stride_reads_a_long_text_to_its_end(client):
    assert len(client.predict([LONG], ignore_labels=[])[0]) == POSITIONS - 2
    assert client.predict([LONG], ignore_labels=[], stride=8)[0][-1]["end"] == len(LONG)


def test_the_windows_of_one_text_keep_to_the_budget(folder):
    client = Client(TokenClassifier, folder)
    passes = record_passes(client.handler.model)
    client.predict([LONG * 8], stride=0)
    assert max(passes) == client.handler.max_batch_cost // POSITIONS < sum(passes)


def test_a_slow_tokenizer_gives_entities_without_offsets():
    words = transformers.ByT5Tokenizer(model_max_length=POSITIONS)
    folder = Path(text_model("BertForTokenClassification", words, vocab_size=384, **LABELS))
    client = Client(TokenClassifier, folder)
    assert client.predict(TEXTS) == alone(folder, TEXTS)
    assert "fast tokenizer" in refusal(client, "a", stride=4)
    assert "fast tokenizer" in refusal(client, "a", aggregation_strategy="first")


@pytest.mark.parametrize(
    ("item", "parameters", "message"),
    [
        (7, {}, "expected text"),
        ("\udc00", {}, "surrogate"),
        ("\udc00", {"stride": 4}, "surrogate"),
        ("a", {"stride": POSITIONS - 2}, "stride must be"),
        ("a", {"stride": -1}, "stride must be"),
        ("a", {"aggregation_strategy": "best"}, "one of"),
        pytest.param("a " * 5_000, {"stride": 4}, "more than", id="many tokens"),
        pytest.param("a" * 500_000, {"stride": 4}, "64 windows", id="many characters"),
    ],
)
def test_bad_requests_are_refused(client, item, parameters, message):
    assert message in refusal(client, item, **parameters)


def test_the_example_handler_finds_whole_entities_in_a_long_text(folder):
    expected = alone(folder, [LONG], aggregation_strategy="first", stride=POSITIONS // 4)
    assert Client(example_handler("token_classifier"), folder).predict([LONG]) == expected
