"""What holds for every SimpleTransformers handler: choosing it, loading it and placing it."""

import json
import os
import subprocess
import sys

import pytest
import torch

import surehand
from support.huggingface_models import drop_weights
from support.simple_models import (
    assert_refused,
    change_saved_args,
    classifier,
    handler_in,
    pretrained,
    sentences,
    tagger,
    trained,
)
from surehand.models.catalog import CATALOG, recognise_simple_transformers
from surehand.testing import Client, SetupError

MODELS = {
    "SimpleClassifier": classifier,
    "SimpleMultiLabel": lambda: classifier(name="MultiLabelClassificationModel"),
    "SimpleNER": tagger,
    "SimpleT5": lambda: trained("T5Model", "t5", pretrained("t5", "ForSeq2SeqLM")),
    "SimpleSeq2Seq": lambda: trained("Seq2SeqModel", "bart", pretrained("bart", "ForSeq2SeqLM")),
    "SimpleRepresentation": lambda: trained("RepresentationModel", "bert", pretrained("bert")),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_folder_serves_quietly_and_is_left_untouched(name, tmp_path, monkeypatch, capfd):
    _, folder = MODELS[name]()
    assert recognise_simple_transformers(folder) == name
    threads = torch.get_num_threads()
    change_saved_args(folder, silent=False, use_cached_eval_features=True, n_gpu=2)
    change_saved_args(folder, thread_count=threads + 1, use_multiprocessed_decoding=True)
    files = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))
    client = Client(getattr(surehand, name), folder)
    capfd.readouterr()

    assert len(client.predict(sentences(*range(1, 41)))) == 40

    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())
    assert files == {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    assert torch.get_num_threads() <= threads


@pytest.mark.parametrize("name", MODELS)
def test_place_moves_a_wrapper_and_tells_it_so(name):
    wrapper, _ = MODELS[name]()
    wrapper.model.train()
    assert surehand.place(surehand.place(wrapper, "meta"), "meta") is wrapper
    assert {weight.device.type for weight in wrapper.model.parameters()} == {"meta"}
    assert str(wrapper.device) == "meta"
    assert not wrapper.model.training


@pytest.mark.parametrize(
    ("saved", "name"),
    [
        ({"model_class": "QuestionAnsweringModel", "model_type": "auto"}, "SimpleQuestionAnswerer"),
        ({"model_class": "QuestionAnsweringModel", "model_type": "bert"}, None),
        ({"model_class": "LanguageGenerationModel"}, "SimpleGenerator"),
        ({"model_class": "LanguageModelingModel"}, None),
        ({}, None),
    ],
)
def test_the_saved_args_choose_the_handler(tmp_path, saved, name):
    (tmp_path / "model_args.json").write_text(json.dumps(saved))
    assert recognise_simple_transformers(tmp_path) == name


def test_naming_the_handlers_imports_no_library():
    names = ", ".join(entry.class_name for entry in CATALOG if entry.extra == "simpletransformers")
    code = f"import sys; from surehand import {names}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "simpletransformers", "torch", "transformers"} & set(imported)


@pytest.mark.parametrize(
    ("name", "architecture", "head"),
    [
        ("SimpleQuestionAnswerer", "bert", "ForQuestionAnswering"),
        ("SimpleGenerator", "gpt2", "ForCausalLM"),
    ],
)
def test_a_wrapper_that_needs_transformers_4_names_the_cure(name, architecture, head):
    with pytest.raises(SetupError, match=r"needs transformers 4.*pip install 'transformers>=4"):
        Client(getattr(surehand, name), pretrained(architecture, head))


def test_a_folder_without_the_head_is_refused():
    with pytest.raises(SetupError, match="holds a BertModel, so the answers would be random"):
        Client(surehand.SimpleClassifier, pretrained("bert"))


def test_a_folder_without_a_tokenizer_is_refused():
    _, folder = classifier()
    for path in [*folder.glob("token*"), *folder.glob("vocab*")]:
        path.unlink()
    with pytest.raises(SetupError, match="no tokenizer"):
        Client(surehand.SimpleClassifier, folder)


def test_a_folder_s_code_runs_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    _, folder = classifier()
    mark = tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\nraise ValueError('it ran')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config"}
    (folder / "config.json").write_text(json.dumps(config))
    change_saved_args(folder, model_type="auto", config={"trust_remote_code": True})

    Client(surehand.SimpleClassifier, folder)
    assert not mark.exists()
    with pytest.raises(SetupError, match="it ran"):
        Client(surehand.SimpleClassifier, folder, options={"trust_remote_code": True})


@pytest.mark.parametrize("name", ["SimpleClassifier", "SimpleMultiLabel", "SimpleNER"])
def test_a_folder_that_names_a_head_but_lacks_its_weights_is_refused(name):
    _, folder = MODELS[name]()
    drop_weights(folder, "classifier.")
    with pytest.raises(SetupError, match="no weights for classifier"):
        Client(getattr(surehand, name), folder)


@pytest.mark.parametrize("name", MODELS)
def test_a_token_without_an_embedding_is_refused(name):
    client = Client(getattr(surehand, name), MODELS[name]()[1])
    client.handler.tokenizer.add_tokens(["<new>"])
    assert_refused(client, "rain <new>", "no embedding")


def test_the_news_handler_refuses_half_of_a_surrogate_pair():
    client = Client(handler_in("news.py"), classifier("roberta")[1])
    assert_refused(client, {"main": "ada \ud800"}, "surrogate")
