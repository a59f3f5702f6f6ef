"""Folders whose weights are not the network's, and those that lack only what is never used."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

from support import simple_models
from support.huggingface_models import (
    close_to,
    drop_weights,
    edit_json,
    pipeline,
    text_model,
)
from surehand import AnyPipeline, SimpleClassifier, TextClassifier, TextGenerator
from surehand.testing import Client, SetupError

CLASSIFIER = "BertForSequenceClassification"
QUERY = "bert.encoder.layer.0.attention.self.query"


def add_weights(folder, weights):
    file = Path(folder, "model.safetensors")
    merged = load(file.read_bytes()) | weights
    file.unlink()
    save_file(merged, file, {"format": "pt"})


@pytest.mark.parametrize(
    ("handler", "make"),
    [
        (AnyPipeline, lambda: text_model("BertForMaskedLM")),
        (SimpleClassifier, lambda: simple_models.pretrained("bert", "ForSequenceClassification")),
    ],
)
def test_a_missing_weight_of_the_body_is_refused(handler, make):
    folder = make()
    drop_weights(folder, QUERY)
    with pytest.raises(SetupError, match=rf"no weights for {QUERY}\.bias \(and 1 other\)"):
        Client(handler, folder)


def test_a_weight_of_another_shape_is_named():
    folder = Path(text_model(CLASSIFIER))
    edit_json(folder / "config.json", id2label=dict(enumerate("abc")))
    with pytest.raises(SetupError, match=r"classifier\.bias .* another shape than config\.json"):
        Client(TextClassifier, folder)


@pytest.mark.parametrize("name", ["weight_scale", "lora_A.default.weight"])
def test_a_weight_that_would_change_a_layer_is_not_skipped(name):
    folder = text_model(CLASSIFIER)
    add_weights(folder, {f"{QUERY}.{name}": torch.ones(1)})
    with pytest.raises(SetupError, match=f"{name}, which .* would ignore"):
        Client(TextClassifier, folder)


def test_the_head_of_another_task_is_skipped():
    folder = text_model(CLASSIFIER)
    expected = pipeline("text-classification", folder)(["a film"])
    add_weights(folder, {"cls.predictions.transform.dense.weight": torch.ones(1)})
    assert Client(TextClassifier, folder).predict(["a film"]) == close_to(expected)


def test_a_pooler_without_weights_is_never_read():
    folder, options = text_model("BertForMaskedLM"), {"task": "feature-extraction"}
    client = Client(AnyPipeline, folder, options=options)
    assert client.predict(["a"]) == close_to([pipeline("feature-extraction", folder)("a")])
    assert client.handler.model.model.pooler is None


def test_an_option_names_weights_that_the_model_never_uses():
    folder = text_model(CLASSIFIER)
    drop_weights(folder, "bert.embeddings.token_type_embeddings")
    client = Client(TextClassifier, folder, options={"unused_weights": ["token_type_embeddings"]})
    assert client.predict(["a film"])[0]["label"].startswith("LABEL_")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], r"model\.safetensors is damaged or cut short"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(damage, message):
    file = Path(text_model(CLASSIFIER), "model.safetensors")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(SetupError, match=message):
        Client(TextClassifier, file.parent)


def test_a_tokenizer_that_is_cut_short_is_named():
    folder = simple_models.pretrained("bert", "ForSequenceClassification")
    for file in (folder / "tokenizer.json", folder / "vocab.txt"):
        file.write_bytes(file.read_bytes()[:101])
        with pytest.raises(SetupError, match=file.name):
            Client(TextClassifier, folder)
        file.unlink()


def test_a_network_that_always_has_a_pooler_needs_no_weights_for_it():
    groups = {f"{name}_groups": 1 for name in ("q", "k", "v", "intermediate", "output")}
    folder = text_model("SqueezeBertModel", embedding_size=16, **groups)
    expected = pipeline("feature-extraction", folder)("a")
    drop_weights(folder, "pooler")
    client = Client(AnyPipeline, folder, options={"task": "feature-extraction"})
    assert client.predict(["a"]) == close_to([expected])


@pytest.mark.parametrize(
    ("handler", "architecture"),
    [
        (TextClassifier, CLASSIFIER),
        (TextGenerator, "GPT2LMHeadModel"),
        (AnyPipeline, "BertForMaskedLM"),
    ],
)
def test_an_adapter_is_not_ignored_where_peft_is_missing(handler, architecture):
    assert not find_spec("peft")
    folder = Path(text_model(architecture))
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    (folder / "adapter_model.safetensors").touch()
    with pytest.raises(SetupError, match="pip install peft"):
        Client(handler, folder)


def test_weights_that_are_all_zero_get_a_warning(caplog):
    folder = text_model(CLASSIFIER)
    Client(TextClassifier, folder)
    assert "all zero" not in caplog.text
    add_weights(folder, {f"{QUERY}.weight": torch.zeros(16, 16)})
    Client(TextClassifier, folder)
    assert f"The weights of {QUERY} are all zero" in caplog.text
