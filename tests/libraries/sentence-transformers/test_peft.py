"""PEFT adapters, compared with the tuned network as it was before it was saved."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder

import surehand
from support.huggingface_models import (
    TEXTS,
    close_to,
    drop_weights,
    edit_json,
    opened,
    picture,
    text_model,
    tokenizer,
    vision_model,
)
from support.servers import pack, serve
from support.tuned_models import lora, new_folder, sentence_model
from surehand import Embedder, Reranker, TextClassifier, TextGenerator
from surehand.repository.sources import open_source
from surehand.testing import Client, SetupError

CLASSIFIER = "BertForSequenceClassification"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def served(folder, **settings):
    """A client for the handler and the folder that the commands would choose."""
    source = open_source(str(folder), None, None, [], new_folder())
    return Client(getattr(surehand, source.handler.class_name), source.model_dir, **settings)


def piped(task, network, base, items, **parameters):
    is_visual = task == "image-classification"
    part = transformers.AutoImageProcessor if is_visual else transformers.AutoTokenizer
    parts = {"image_processor" if is_visual else "tokenizer": part.from_pretrained(base)}
    pipeline = transformers.pipeline(task, network, device="cpu", **parts)
    return [pipeline(opened(item) if is_visual else item, **parameters) for item in items]


def assert_classifies_as(client, network, base):
    expected = piped("text-classification", network, base, TEXTS, top_k=None)
    assert client.predict(TEXTS, top_k=None) == close_to(expected)


@pytest.mark.parametrize("place", ["alone", "beside"])
@pytest.mark.parametrize(
    ("architecture", "task_type", "task", "items", "parameters"),
    [
        (CLASSIFIER, "SEQ_CLS", "text-classification", TEXTS, {"top_k": 2}),
        ("BertForTokenClassification", "TOKEN_CLS", "token-classification", TEXTS, {}),
        ("LlamaForCausalLM", "CAUSAL_LM", "text-generation", TEXTS, {"max_new_tokens": 5}),
        ("BertForMaskedLM", None, "fill-mask", ["a [MASK] film"], {"top_k": 3}),
        ("ViTForImageClassification", None, "image-classification", [picture()], {"top_k": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) and "For" in value else "",
)
def test_an_adapter_answers_as_it_did_in_training(
    architecture, task_type, task, items, parameters, place
):
    base = (vision_model if "ViT" in architecture else text_model)(architecture)
    extra = {"do_sample": False} if task == "text-generation" else {}
    untuned = getattr(transformers, architecture).from_pretrained(base)
    before = piped(task, untuned, base, items, **parameters, **extra)
    targets = {"target_modules": r".*\.(query|value|q_proj|v_proj)"}
    folder, tuned = lora(base, architecture, task_type, place == "beside" and base, **targets)
    expected = piped(task, tuned, base, items, **parameters, **extra)
    assert before != close_to(expected)
    assert served(folder).predict(items, **parameters) == close_to(expected)


def test_an_adapter_for_text_to_text():
    base = text_model("BartForConditionalGeneration")
    folder, tuned = lora(base, "BartForConditionalGeneration", "SEQ_2_SEQ_LM")
    words = transformers.AutoTokenizer.from_pretrained(base)
    ids = [tuned.generate(**words(text, return_tensors="pt"), max_new_tokens=6) for text in TEXTS]
    expected = [words.decode(each[0], skip_special_tokens=True) for each in ids]
    answers = served(folder).predict(TEXTS, max_new_tokens=6)
    assert [answer["generated_text"] for answer in answers] == expected


def test_an_adapter_for_question_answering():
    base = text_model("BertModel")
    folder, tuned = lora(base, "BertForQuestionAnswering", "QUESTION_ANS")
    client = served(folder)
    inputs = client.handler.tokenizer("who?", TEXTS[2], return_tensors="pt")
    assert type(client.handler).__name__ == "QuestionAnswerer"
    assert torch.allclose(client.handler.model(**inputs)[0], tuned(**inputs)[0], atol=1e-4)


@pytest.mark.parametrize("start", ["BertModel", "BertForPreTraining", CLASSIFIER])
def test_the_adapters_head_decides_the_task_and_the_number_of_labels(start):
    base = text_model(start)
    config = {"num_labels": 5, "ignore_mismatched_sizes": True}
    folder, tuned = lora(base, CLASSIFIER, "SEQ_CLS", config=config)
    assert_classifies_as(served(folder), tuned, base)


def test_the_labels_of_a_base_come_with_a_warning(caplog):
    base = text_model(CLASSIFIER, id2label={0: "bad", 1: "good"})
    folder, tuned = lora(base, CLASSIFIER, "SEQ_CLS")
    assert_classifies_as(served(folder), tuned, base)
    assert "the names of its labels" in caplog.text


def test_a_config_saved_with_the_adapter_names_its_labels():
    base = text_model("DistilBertForMaskedLM", hidden_dim=32)
    folder, tuned = lora(
        base,
        "DistilBertForSequenceClassification",
        "SEQ_CLS",
        config={"id2label": dict(enumerate(["bad", "fair", "good"]))},
        target_modules=["q_lin"],
    )
    tuned.config.save_pretrained(folder)
    assert_classifies_as(Client(TextClassifier, folder), tuned, base)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_an_adapter_that_also_trained_the_biases(bias):
    base = text_model(CLASSIFIER)
    folder, tuned = lora(base, CLASSIFIER, "SEQ_CLS", bias=bias)
    assert_classifies_as(served(folder), tuned, base)


def test_an_adapter_that_transformers_saved_keeps_the_head_of_its_base():
    base, folder = text_model(CLASSIFIER), new_folder()
    tuned = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    tuned.add_adapter(peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    tuned.save_pretrained(folder)
    assert_classifies_as(served(folder), tuned.eval(), base)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(use_dora=True, init_lora_weights=False),
        peft.IA3Config(init_ia3_weights=False),
        peft.LoHaConfig(init_weights=False, target_modules=["query"]),
    ],
    ids=["DoRA", "IA3", "LoHa"],
)
def test_other_methods(config):
    base, folder = text_model(CLASSIFIER), new_folder()
    tuned = peft.get_peft_model(getattr(transformers, CLASSIFIER).from_pretrained(base), config)
    tuned.save_pretrained(folder)
    assert_classifies_as(served(folder), tuned.eval().get_base_model(), base)


def test_tokens_that_were_added_in_training():
    base, folder = text_model("LlamaForCausalLM"), new_folder()
    words, network = tokenizer(framed=False), transformers.LlamaForCausalLM.from_pretrained(base)
    words.add_tokens(["<new>"])
    network.resize_token_embeddings(len(words))
    tuned = peft.get_peft_model(network, peft.LoraConfig("CAUSAL_LM", init_lora_weights=False))
    tuned.save_pretrained(folder, save_embedding_layers=True)
    words.save_pretrained(folder)
    parameters = {"max_new_tokens": 5, "do_sample": False}
    expected = piped("text-generation", network.eval(), folder, ["a <new>"], **parameters)
    assert served(folder).predict(["a <new>"], **parameters) == expected


def test_an_adapter_on_one_of_two_tied_layers_changes_only_that_one():
    base = text_model("LlamaForCausalLM", tie_word_embeddings=True)
    folder, tuned = lora(base, "LlamaForCausalLM", "CAUSAL_LM", target_modules=["lm_head"])
    ids = torch.tensor([[5, 6, 7]])
    assert torch.allclose(served(folder).handler.model(ids).logits, tuned(ids).logits, atol=1e-4)


@pytest.mark.parametrize("architecture", [CLASSIFIER, "LlamaForCausalLM"])
def test_a_small_change_to_bfloat16_weights_is_not_rounded_away(architecture, monkeypatch):
    monkeypatch.setattr("surehand.core.acceleration.backends._cpu_has", lambda _: True)
    base = text_model(architecture)
    getattr(transformers, architecture).from_pretrained(base).bfloat16().save_pretrained(base)
    folder, _ = lora(base, architecture, lora_alpha=0.5)
    library = getattr(transformers, architecture).from_pretrained(folder)
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(served(folder).handler.model(ids).logits, library(ids).logits)


@pytest.mark.parametrize("settings", [{"runtime": "onnx"}, {"precision": "float32"}])
def test_a_merged_adapter_takes_the_speed_settings(settings, caplog):
    base = text_model(CLASSIFIER)
    folder, tuned = lora(base, CLASSIFIER, "SEQ_CLS")
    client = served(folder, **settings)
    assert_classifies_as(client, tuned, base)
    assert not any("lora" in name for name, _ in client.handler.model.named_modules())
    assert "Falling back" not in caplog.text


def test_an_embedder_and_a_reranker():
    embedder = sentence_model()
    reranker = CrossEncoder(text_model(CLASSIFIER, num_labels=1), device="cpu")
    pairs = [["who?", text] for text in TEXTS]
    for model, run, items, handler in (
        (embedder, embedder.encode, TEXTS, Embedder),
        (reranker, reranker.predict, pairs, Reranker),
    ):
        before, folder = run(items), new_folder()
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=8, init_lora_weights=False))
        model.save(str(folder))
        client = served(folder)
        assert type(client.handler) is handler
        assert not np.allclose(run(items), before, atol=1e-3)
        assert client.predict(items) == close_to(run(items))


def test_an_embedder_whose_network_is_in_a_subfolder():
    model, folder = sentence_model(), new_folder()
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=8, init_lora_weights=False))
    model[0].save_in_root = False
    model.save(str(folder))
    assert (folder / "0_Transformer" / "adapter_config.json").is_file()
    assert served(folder).predict(TEXTS) == close_to(model.encode(TEXTS))


def test_a_base_is_found_relative_to_the_adapter(tmp_path):
    base = shutil.copytree(text_model(CLASSIFIER), tmp_path / "base")
    folder, tuned = lora(base, CLASSIFIER, "SEQ_CLS", tmp_path / "adapter")
    edit_json(folder / CONFIG, base_model_name_or_path="./base")
    assert_classifies_as(served(folder), tuned, base)


def test_a_base_is_found_by_its_hub_id():
    base = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    folder, tuned = lora(base, "DistilBertForSequenceClassification", target_modules=["q_lin"])
    assert_classifies_as(served(folder), tuned, base)
    assert_classifies_as(Client(TextClassifier, folder), tuned, base)


def rename_weights(folder, _):
    file = folder / WEIGHTS
    weights = load_file(file)
    renamed = {name.replace(".bert.", ".bert.module."): weights[name] for name in weights}
    save_file(renamed, folder / "renamed")
    (folder / "renamed").replace(file)


def replace_base(_, base):
    shutil.copytree(text_model(CLASSIFIER, hidden_size=8), base, dirs_exist_ok=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (rename_weights, "does not fit its base model"),
        (replace_base, "does not fit its base model"),
        (lambda _, base: drop_weights(base, "bert.encoder"), "would be random"),
        (lambda folder, _: (folder / WEIGHTS).write_bytes(b"cut"), f"{WEIGHTS} is damaged"),
        (lambda folder, _: edit_json(folder / CONFIG, peft_type="lora"), f"read .*{CONFIG}"),
        (lambda folder, _: edit_json(folder / CONFIG, r="2"), f"values in {CONFIG}"),
        (lambda _, base: shutil.rmtree(base), "was not found"),
        (lambda folder, _: (folder / WEIGHTS).unlink(), "no adapter_model"),
        (lambda folder, _: (folder / CONFIG).unlink(), "no adapter_config.json"),
        (lambda folder, base: shutil.copy(folder / CONFIG, base), "of its own"),
    ],
)
def test_a_damaged_adapter_or_base_is_refused(damage, message):
    base = text_model(CLASSIFIER)
    folder, _ = lora(base, CLASSIFIER, "SEQ_CLS")
    damage(folder, base)
    for load in (served, lambda folder: Client(TextClassifier, folder)):
        with pytest.raises(SetupError, match=message):
            load(folder)


def test_a_damaged_file_is_named_by_the_users_own_path():
    folder, _ = lora(text_model(CLASSIFIER), CLASSIFIER)
    (folder / WEIGHTS).write_bytes(b"cut")
    with pytest.raises(SetupError, match=f"^{folder / WEIGHTS} is damaged"):
        served(folder)


def test_an_adapter_that_did_not_save_its_new_head_is_refused():
    folder, _ = lora(text_model("BertModel"), CLASSIFIER)
    with pytest.raises(SetupError, match=r"no weights for classifier\.bias"):
        served(folder)


def test_prompt_tuning_is_refused_by_name():
    folder = new_folder()
    network = transformers.AutoModel.from_pretrained(text_model("GPT2LMHeadModel"))
    config = peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    peft.get_peft_model(network, config).save_pretrained(folder)
    with pytest.raises(SetupError, match="of the kind PROMPT_TUNING"):
        Client(TextGenerator, folder)


@pytest.mark.parametrize("kind", ["folder", "project"])
def test_an_archive_holds_the_base_model_and_lists_peft(kind, tmp_path):
    model, folder = sentence_model(), tmp_path / "tuned"
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=8, init_lora_weights=False))
    model.save(str(folder))
    if kind == "project":
        (folder / "handler.py").write_text("from surehand import Embedder\n")
    archive = pack(folder, tmp_path / "out")
    config = json.loads((folder / CONFIG).read_text())
    shutil.rmtree(Path(config["base_model_name_or_path"]))
    with zipfile.ZipFile(archive) as packed:
        assert f"peft=={peft.__version__}" in packed.read("requirements.txt").decode().split()
    with serve(archive, host="torchserve" if kind == "folder" else "kserve") as server:
        assert server.predict(TEXTS) == close_to(model.encode(TEXTS))
