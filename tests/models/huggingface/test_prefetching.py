"""Texts are tokenised in batches, and off the CPU on a thread, with no change to their tokens."""

import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engines import run
from support.huggingface_models import text_model
from support.servers import wait_for
from surehand import TextClassifier
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.model_config import ModelConfig


class Echo(TextClassifier):
    """Answers with the tokens."""

    examples = ()

    def predict(self, batch):
        return batch

    def postprocess(self, tokens):
        return tokens


@pytest.fixture(scope="module", params=["cpu", "mps"])
def engine(request):
    """No tensor is made, so the name of a device is enough to start the thread."""
    config = ModelConfig({"device": "cpu", "max_batch_size": 4})
    spec = ModelSpec(lambda: Echo, Path(text_model("BertForSequenceClassification")), config)
    engine = Loader(spec).engine()
    engine.handler.device = request.param
    return engine


@pytest.fixture
def calls(engine, monkeypatch):
    """The thread and the number of texts of each call of the tokenizer."""
    calls, kind = [], type(engine.handler.tokenizer)
    tokenize = kind.__call__

    def record(self, texts, *others, **keywords):
        count = 1 if isinstance(texts, str) else len(texts)
        calls.append((threading.current_thread(), count))
        return tokenize(self, texts, *others, **keywords)

    monkeypatch.setattr(kind, "__call__", record)
    return calls


texts = st.lists(st.sampled_from(["good", "bad", "a film " * 40, "[SEP]", " ", "é", "\ud800"]))
texts = texts.map(" ".join)
items = texts | st.lists(texts, min_size=2, max_size=2) | st.fixed_dictionaries({"text": texts})


@settings(max_examples=30)
@given(st.lists(st.lists(items, min_size=1, max_size=8), max_size=5))
def test_an_item_gets_the_tokens_or_the_error_that_it_would_get_alone(engine, requests):
    for request, together in zip(requests, run(engine, *requests), strict=True):
        alone = [run(engine, [item])[0] for item in request]
        if any(isinstance(each, Exception) for each in alone):
            assert together.status == 400
        else:
            assert together == [tokens for (tokens,) in alone]


def test_many_small_requests_share_one_call_of_the_tokenizer(engine, calls):
    run(engine, *([f"good {number}"] for number in range(50)))
    assert [count for _, count in calls] == [50]


def test_off_the_cpu_the_next_window_is_tokenised_during_predict(engine, calls, monkeypatch):
    is_cpu, seen = engine.handler.device == "cpu", []

    def predict(batch):
        if not is_cpu:
            wait_for(lambda: len(calls) == 2, "the second window", 10)
        seen.append(len(calls))
        return batch

    monkeypatch.setattr(engine.handler, "predict", predict)
    (answers,) = run(engine, [f"good {number}" for number in range(256)])
    assert (len(answers), [count for _, count in calls]) == (256, [128, 128])
    assert (seen[0], calls[1][0] is threading.current_thread()) == (1 if is_cpu else 2, is_cpu)
