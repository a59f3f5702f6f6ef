"""Which handler a folder gets, and which folders are refused."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import surehand
from support.huggingface_models import (
    add_custom_generate,
    edit_json,
    refusal,
    text_model,
    tokenizer,
    vision_model,
)
from surehand.models.catalog import choose, recognise_transformers
from surehand.models.huggingface.tasks import task_of
from surehand.repository.sources import open_source
from surehand.testing import Client, SetupError

ARCHITECTURES = {
    "TextClassifier": "BertForSequenceClassification",
    "TokenClassifier": "BertForTokenClassification",
    "QuestionAnswerer": "BertForQuestionAnswering",
    "TextGenerator": "GPT2LMHeadModel",
    "TextToText": "BartForConditionalGeneration",
    "ImageClassifier": "ViTForImageClassification",
    "AnyPipeline": "BertForMaskedLM",
}
# One for each way of loading.
LOADERS = ["TextClassifier", "ImageClassifier", "AnyPipeline"]


def folder_for(name):
    build = vision_model if name == "ImageClassifier" else text_model
    return Path(build(ARCHITECTURES[name]))


def load(name, folder, **options):
    return Client(getattr(surehand, name), folder, options=options)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_saved_folder_gets_a_handler_that_answers_its_own_examples(name):
    folder = folder_for(name)
    assert choose(folder, "it").class_name == name
    client = load(name, folder)
    assert len(client.predict(client.handler.examples)) == 1


@pytest.mark.parametrize(
    ("architecture", "config", "processor", "task"),
    [
        ("LlamaForCausalLM", {}, None, "text-generation"),
        ("MarianMTModel", {}, None, "text2text-generation"),
        ("T5WithLMHeadModel", {"is_encoder_decoder": True}, None, "text2text-generation"),
        ("XLMWithLMHeadModel", {}, None, "fill-mask"),
        ("DeiTForImageClassificationWithTeacher", {}, {"size": 9}, "image-classification"),
        (
            "WhisperForConditionalGeneration",
            {},
            {"sampling_rate": 9},
            "automatic-speech-recognition",
        ),
        ("LlavaForConditionalGeneration", {"vision_config": {}}, None, "image-text-to-text"),
        ("ViltForQuestionAnswering", {}, {"size": 9}, None),
        ("VisionEncoderDecoderModel", {}, {"size": 9}, None),
        ("BertModel", {}, None, None),
        ("BertForPreTraining", {}, None, None),
    ],
)
def test_a_task_is_told_from_the_folders_files(tmp_path, architecture, config, processor, task):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture], **config}))
    if processor:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    assert task_of(tmp_path) == task


@pytest.mark.parametrize(
    "config",
    [[], None, "text", {}, *({"architectures": odd} for odd in (None, [], 7, [7], {"a": 1}, "a"))],
)
def test_an_odd_config_is_not_recognised(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert recognise_transformers(tmp_path) is None


def test_a_task_among_the_options_chooses_the_general_handler(tmp_path_factory):
    folder = Path(text_model("BertModel"))

    def chosen(*assignments):
        scratch = tmp_path_factory.mktemp("scratch")
        return open_source(str(folder), None, None, assignments, scratch).handler.class_name

    assert recognise_transformers(folder) is None
    assert chosen("handler.task=feature-extraction") == "AnyPipeline"
    (folder / "model-config.yaml").write_text("handler:\n  task: feature-extraction\n")
    assert chosen() == "AnyPipeline"


def test_choosing_and_importing_a_handler_loads_no_library():
    script = (
        "import sys, pathlib, surehand\n"
        "from surehand.models import catalog\n"
        "assert catalog.choose(pathlib.Path(sys.argv[1]), 'it')\n"
        "names = [each.class_name for each in catalog.CATALOG if each.extra == 'transformers']\n"
        "assert len([getattr(surehand, name) for name in names]) == 7\n"
        "assert not {'torch', 'transformers', 'numpy', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, folder_for("AnyPipeline")], check=True)


@pytest.mark.parametrize("name", ["TextClassifier", "QuestionAnswerer", "ImageClassifier"])
def test_a_model_without_the_head_is_refused(name):
    folder = vision_model("ViTModel") if name == "ImageClassifier" else text_model("BertModel")
    with pytest.raises(SetupError, match="would be random"):
        load(name, folder)


@pytest.mark.parametrize("name", ["TextClassifier", "TextGenerator", "TextToText", "AnyPipeline"])
def test_a_folder_without_a_tokenizer_is_refused(name):
    folder = folder_for(name)
    for file in [*folder.glob("tokenizer*"), *folder.glob("special_tokens*")]:
        file.unlink()
    # transformers 4 fails by itself.
    with pytest.raises(SetupError, match=r"has no tokenizer|load failed"):
        load(name, folder)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("TextClassifier", {"max_lenght": 9}, 'Did you mean "max_length"'),
        ("TextClassifier", {"max_length": "9"}, "must be a"),
        ("TextClassifier", {"max_length": 49}, "at most 48"),
        ("TextClassifier", {"max_length": 3}, "room for text"),
        ("TextGenerator", {"max_new_tokens_limit": 0}, "1 or more"),
        ("ImageClassifier", {"max_length": 9}, "unknown option"),
        ("AnyPipeline", {"trust_remote_code": "no"}, "must be a"),
    ],
)
def test_a_wrong_option_is_refused(name, options, message):
    with pytest.raises(SetupError, match=message):
        load(name, folder_for(name), **options)


@pytest.mark.parametrize(
    ("name", "auto_class"),
    list(zip(LOADERS, ["SequenceClassification", "ImageClassification", "MaskedLM"])),
)
def test_a_folders_code_runs_only_when_asked(name, auto_class, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    # Or the folder's class would stand for its architecture in every later test.
    monkeypatch.setattr(f"transformers.AutoModelFor{auto_class}.register", lambda *_, **__: None)
    monkeypatch.setattr("builtins.input", lambda _: "y")
    folder, mark = folder_for(name), tmp_path / "ran"
    (folder / "custom.py").write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        f"class Custom(transformers.{ARCHITECTURES[name]}): pass\n"
    )
    edit_json(folder / "config.json", auto_map={f"AutoModelFor{auto_class}": "custom.Custom"})
    load(name, folder)
    assert not mark.exists()
    load(name, folder, trust_remote_code=True)
    assert mark.exists()


@pytest.mark.parametrize("name", LOADERS)
def test_pickled_weights_cannot_run_code(name, tmp_path):
    class Marking:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = folder_for(name)
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Marking()}, folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"(?i)weights.only|unable to load|could not load"):
        load(name, folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("part", [".", "decoder"])
@pytest.mark.parametrize("name", [*LOADERS, "TextToText", "Embedder", "SimpleGenerator"])
def test_a_custom_generate_file_is_refused(name, part, tmp_path):
    add_custom_generate(tmp_path / part)
    with pytest.raises(SetupError, match=r"generate\.py.*trust_remote_code"):
        load(name, tmp_path)


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in LOADERS[1:]])
def test_a_token_without_an_embedding_is_refused(name):
    words = tokenizer()
    words.add_tokens(["<new>"])
    client = load(name, text_model(ARCHITECTURES[name], words))
    item = {"question": "who", "context": "a <new>"} if name == "QuestionAnswerer" else "a <new>"
    assert 'no embedding for the token "<new>"' in refusal(client, item)


def test_a_model_for_entailment_mentions_the_zero_shot_task(tmp_path, caplog):
    caplog.set_level("INFO", "surehand")
    labels = dict(enumerate(["CONTRADICTION", "ENTAILMENT"]))
    open_source(
        text_model(ARCHITECTURES["TextClassifier"], id2label=labels), None, None, [], tmp_path
    )
    assert "handler.task=zero-shot-classification" in caplog.text
