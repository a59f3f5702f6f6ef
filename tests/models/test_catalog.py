import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import surehand
from support.strategies import json_values
from support.tabular_models import ROWS, onnx_model
from surehand.core.errors import SetupError
from surehand.models.catalog import CATALOG, choose
from surehand.models.huggingface.peft_folders import with_bases
from surehand.models.packages import possible_modules
from surehand.repository.dependencies import dependencies_of
from surehand.testing import Client

KEYS = ["architectures", "model_class", "model_type", "sentence_transformers", "sampling_rate"]
KEYS += ["peft_type", "task_type", "auto_mapping", "base_model_name_or_path", "pretrained_cfg"]
KEYS += ["quantization_config", "quant_method", "backbone", "tokenizer_class", "quantization"]
FILES = ["config.json", "model_args.json", "modules.json", "config_sentence_transformers.json"]
FILES += ["adapter_config.json", "adapter_model.bin", "model.safetensors", "config_setfit.json"]
FILES += ["preprocessor_config.json", "tokenizer_config.json"]
documents = json_values | st.dictionaries(st.sampled_from(KEYS), json_values)
CLASSIFIER = {"config.json": {"architectures": ["BertForSequenceClassification"]}}
MASKED = {"config.json": {"architectures": ["BertForMaskedLM"]}, "model.safetensors": ""}
HEADLESS = {"config.json": {"architectures": ["BertModel"]}, "model.safetensors": ""}
SENTENCE = {**MASKED, "modules.json": []}
KIND = "config_sentence_transformers.json"


def write(folder, files):
    for name, document in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(document))
    return folder


def adapter(**settings):
    return {"adapter_config.json": {"peft_type": "LORA", **settings}, "adapter_model.bin": ""}


def test_the_catalog_lists_every_public_ready_made_handler():
    classes = [name for name in surehand.__all__ if name[0].isupper()]
    others = {"Client", "Handler", "InvalidInput", "Request", "RequestError", "Response"}
    others |= {"Done", "StreamHandler", "Usage"}
    ready_made = set(classes) - others - {"KServeModel", "SeldonModel"}
    assert sorted(entry.class_name for entry in CATALOG) == sorted(ready_made)
    assert all(issubclass(getattr(surehand, name), surehand.Handler) for name in ready_made)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_is_read_in_any_of_jsons_encodings(tmp_path, encoding):
    config = '{"architectures": ["BertForSequenceClassification"], "cut": NaN}'
    (tmp_path / "config.json").write_text(config, encoding)
    assert choose(tmp_path, "it").class_name == "TextClassifier"


@pytest.mark.parametrize("content", [b"{", b'"\xff"', b"[" * 100_000], ids=["cut", "bytes", "deep"])
def test_a_broken_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(SetupError, match=r"config\.json: not valid JSON"):
        choose(tmp_path, "it")


@example({})
@example({"modules.json": []})
@given(st.dictionaries(st.sampled_from(FILES), documents))
def test_any_folder_gets_a_handler_or_a_plain_error(tmp_path_factory, files):
    folder = write(tmp_path_factory.mktemp("any"), files)
    try:
        assert choose(with_bases(folder, folder, lambda *_: None), "any") in CATALOG
    except SetupError as error:
        assert re.search("No ready-made handler fits any|adapter|damaged", str(error))  # noqa: PT017
    assert all(isinstance(module, str) for module in possible_modules(folder))


@pytest.mark.parametrize(
    ("files", "handler"),
    [
        ({**SENTENCE, KIND: {"model_type": "SparseEncoder"}}, "SparseEmbedder"),
        ({**SENTENCE, KIND: []}, "Embedder"),
        ({**SENTENCE, "model_head.pkl": ""}, "SetFitClassifier"),
        ({**MASKED, "model_args.json": {"model_class": "LanguageModelingModel"}}, "AnyPipeline"),
        ({**MASKED, "onnx/model.onnx": "", "tf_model.h5": ""}, "AnyPipeline"),
        ({**MASKED, **adapter(task_type="SEQ_CLS")}, "TextClassifier"),
        ({**HEADLESS, **adapter(task_type="CAUSAL_LM")}, "TextGenerator"),
        ({"config.json": {"pretrained_cfg": {}, "num_classes": 9}}, "ImageClassifier"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_changes_the_model_changes_its_handler(tmp_path, files, handler):
    assert choose(write(tmp_path, files), "it").class_name == handler


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({**SENTENCE, KIND: {"model_type": "MultiVectorEncoder"}}, '"MultiVectorEncoder"'),
        ({**MASKED, "modules.json": [{"type": "pylate.models.Dense.Dense"}]}, "ColBERT"),
        ({**SENTENCE, "config_setfit.json": {"span_context": 3}}, "aspect-based"),
        ({**MASKED, "model_args.json": {"model_class": "RetrievalModel"}}, "RetrievalModel"),
        ({**MASKED, "gliner_config.json": {}}, "GLiNER"),
        ({**MASKED, "adapter_config.json": {"name": "sst"}}, "PEFT did not write it"),
        ({**adapter(base_model_name_or_path="/gone")}, '"/gone", was not found'),
        ({**CLASSIFIER, "onnx/model.onnx": ""}, "ONNX export of a BertForSequenceClassification"),
        ({**CLASSIFIER, "openvino_model.xml": ""}, "OpenVINO"),
        ({**CLASSIFIER, "tf_model.h5": ""}, "only TensorFlow's weights"),
        ({**HEADLESS, "model.onnx": "", "model.pkl": ""}, "BertModel, whose task"),
        ({"model_index.json": {}}, "Diffusers"),
        ({"llama.Q4_K_M.gguf": ""}, "GGUF"),
        ({"1/saved_model.pb": ""}, "SavedModel"),
        ({"config.json": {}, "model.bin": "", "shared_vocabulary.json": []}, "CTranslate2"),
        ({"weights.pt": ""}, "state_dict"),
        ({"checkpoint-90/a": "", "checkpoint-100/a": ""}, "such as it/checkpoint-100"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kind_that_is_not_served_is_named(tmp_path, files, kind):
    with pytest.raises(SetupError, match=kind):
        choose(write(tmp_path, files), "it")


def test_a_torch_file_that_is_cut_short_is_called_so(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"PK\x03\x04")
    with pytest.raises(SetupError, match=r"model\.pt is damaged or cut short"):
        choose(tmp_path, "it")


def test_an_onnx_export_is_served_as_its_refusal_advises(tmp_path):
    onnx_model(write(tmp_path, CLASSIFIER) / "onnx")
    with pytest.raises(SetupError, match=r"--set handler\.file=") as refusal:
        choose(tmp_path, "it")
    options = {"file": str(refusal.value).rpartition("=")[2].rstrip(".")}
    assert choose(tmp_path, "it", options).class_name == "OnnxModel"
    client = Client(surehand.OnnxModel, tmp_path, options=options)
    assert len(client.predict(ROWS)) == len(ROWS)


def test_a_missing_timm_is_named(tmp_path):
    write(tmp_path, {"config.json": {"pretrained_cfg": {}, "num_classes": 9}})
    with pytest.raises(SetupError, match="pip install timm"):
        Client(surehand.ImageClassifier, tmp_path)


@pytest.mark.parametrize(
    ("files", "modules"),
    [
        (adapter(), {"peft"}),
        ({"config.json": {"backbone": "resnet50"}}, {"timm"}),
        ({"config.json": {"quantization_config": {"load_in_4bit": True}}}, {"bitsandbytes"}),
        ({"preprocessor_config.json": {"sampling_rate": 9}}, {"soundfile", "soxr"}),
        ({"source.spm": ""}, {"sentencepiece"}),
        ({"config.json": {"auto_map": {}}}, {"einops"}),
    ],
)
def test_the_packages_that_a_folder_needs_are_dependencies(tmp_path, files, modules):
    handler, model = tmp_path / "handler.py", write(tmp_path / "model", files)
    handler.write_text("from surehand import AnyPipeline")
    (model / "modeling.py").write_text("import einops")
    assert modules <= dependencies_of(handler, model).all_modules()
    assert not modules & dependencies_of(handler, tmp_path).all_modules()


def test_a_handlers_own_config_need_not_be_json(tmp_path):
    (tmp_path / "config.json").write_text("{ // Comments are fine for its own reader.\n}")
    (tmp_path / "handler.py").write_text("import transformers")
    assert dependencies_of(tmp_path / "handler.py", tmp_path).modules == {"transformers"}
