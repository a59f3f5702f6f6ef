"""`precision` for each ready-made handler. Those of other libraries are in tests/libraries."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import surehand
from support import simple_models
from support.huggingface_models import TEXTS, text_model, vision_model
from support.precisions import assert_serves_in, client_in, live_tensor_bytes, product_dtypes
from support.tabular_models import onnx_model, sklearn_model
from surehand import AnyPipeline, Handler, TextClassifier, TextGenerator, TorchModule, accelerate
from surehand.core.acceleration import backends
from surehand.models.catalog import CATALOG
from surehand.testing import Client, RequestError, SetupError

SMALL_WEIGHTS = {"initializer_range": 0.1}
BERT = "BertForSequenceClassification"


def wrapped(name, model_type, head):
    start = simple_models.pretrained(model_type, head)
    return simple_models.trained(name, model_type, start, max_length=8)[1]


FOLDERS = {
    "TextClassifier": lambda: text_model(BERT, **SMALL_WEIGHTS),
    "TokenClassifier": lambda: text_model("AlbertForTokenClassification", **SMALL_WEIGHTS),
    "QuestionAnswerer": lambda: text_model("BertForQuestionAnswering", **SMALL_WEIGHTS),
    "TextGenerator": lambda: text_model("LlamaForCausalLM"),
    "TextToText": lambda: text_model("BartForConditionalGeneration"),
    "ImageClassifier": lambda: vision_model("ViTForImageClassification", **SMALL_WEIGHTS),
    "AnyPipeline": lambda: text_model("BertForMaskedLM"),
    "SimpleClassifier": lambda: simple_models.classifier()[1],
    "SimpleMultiLabel": lambda: simple_models.classifier(name="MultiLabelClassificationModel")[1],
    "SimpleNER": lambda: simple_models.tagger()[1],
    "SimpleT5": lambda: wrapped("T5Model", "t5", "ForSeq2SeqLM"),
    "SimpleSeq2Seq": lambda: wrapped("Seq2SeqModel", "bart", "ForSeq2SeqLM"),
    "SimpleRepresentation": lambda: simple_models.pretrained("bert"),
}
TESTED_ELSEWHERE = {
    *("SimpleQuestionAnswerer", "SimpleGenerator", "Embedder", "Reranker"),
    *("SparseEmbedder", "SetFitClassifier", "KerasModel", "EasyOCRReader", "TorchModule"),
}
# These run a file as it was saved, and refuse a precision.
UNCONVERTED = {"OnnxModel": onnx_model, "SklearnModel": sklearn_model}
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith("Simple") else [])
    for name in (entry.class_name for entry in CATALOG)
    if name not in {*TESTED_ELSEWHERE, *UNCONVERTED}
]


@cache
def folder_of(name):
    return FOLDERS[name]()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", NAMES)
def test_every_handler_computes_in_the_precision_that_is_set(name, precision):
    if (name, precision) == ("SimpleT5", "float16"):
        pytest.skip("transformers keeps some of T5's layers in float32, where they would overflow")
    assert_serves_in(precision, getattr(surehand, name), folder_of(name))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("name", UNCONVERTED)
def test_a_handler_that_cannot_convert_its_model_refuses_a_precision(name, precision, tmp_path):
    with pytest.raises(SetupError, match=f"{name} cannot use .* precision {precision}"):
        client_in(precision, getattr(surehand, name), UNCONVERTED[name](tmp_path))


@pytest.mark.parametrize("precision", ["bfloat16", "tf32"])
@pytest.mark.parametrize("name", ["TextClassifier", "TextGenerator", "ImageClassifier"])
def test_a_device_without_the_precision_runs_float32_and_says_so_once(
    name, precision, monkeypatch, caplog
):
    monkeypatch.setattr(backends, "_cpu_has", lambda _: False)
    client = Client(getattr(surehand, name), folder_of(name), device="cpu", precision=precision)
    assert client.handler.model.dtype == torch.float32
    assert caplog.text.count("Falling back to float32") == 1


@pytest.mark.parametrize("runtime", ["eager", "compile"])
def test_a_network_that_float16_breaks_gets_its_own_weights_back(runtime, tmp_path, caplog):
    source = folder_of("TextClassifier")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    model.bert.encoder.layer[0].intermediate.dense.weight.data *= 1e6
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    expected = client_in("float32", TextClassifier, tmp_path).predict(TEXTS)
    assert (
        client_in("float16", TextClassifier, tmp_path, runtime=runtime).predict(TEXTS) == expected
    )
    assert "Falling back to float32" in caplog.text


def test_a_generator_that_overflows_float16_gives_an_error_and_not_a_text():
    client = client_in("float16", TextGenerator, folder_of("TextGenerator"))
    client.handler.model.model.layers[0].mlp.up_proj.weight.data *= 1e5
    with pytest.raises(RequestError, match="overflow float16"):
        client.predict(["a good film"])


def test_a_subclass_may_change_the_model_in_load_and_gets_float32_from_it():
    class NewHead(TextClassifier):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            model.classifier = nn.Linear(16, 2)
            return model

    handler = client_in("bfloat16", NewHead, folder_of("TextClassifier")).handler
    inputs = handler.tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert handler.model.classifier.weight.dtype == torch.bfloat16
    assert handler.model(**inputs).logits.dtype == torch.float32


@pytest.mark.slow
def test_a_converted_encoder_is_compiled(monkeypatch, caplog):
    graphs, compile_with = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *x, **y: compile_with(*x, **y, backend=backend))
    client = client_in("bfloat16", TextClassifier, folder_of("TextClassifier"), runtime="compile")
    assert len(client.predict(TEXTS)) == len(TEXTS)
    assert graphs
    assert client.handler.model.dtype == torch.bfloat16
    assert "float32" not in caplog.text


class Network(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(32, 200), nn.GELU(), nn.Linear(200, 200))

    def first(self, rows):
        return self[0](rows)


class Own(Handler):
    def load(self, model_dir, device):
        return accelerate(Network(), torch.randn(3, 32))

    def predict(self, rows):
        return self.model(torch.tensor(rows))


def exported(folder):
    sizes = [{0: torch.export.Dim("n")}]
    program = torch.export.export(Network().eval(), (torch.randn(3, 32),), dynamic_shapes=sizes)
    torch.export.save(program, folder / "model.pt2")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "save"),
    [
        (TextClassifier, lambda _: text_model(BERT, hidden_size=64, **SMALL_WEIGHTS)),
        (TextClassifier, lambda _: text_model("AlbertForSequenceClassification", **SMALL_WEIGHTS)),
        (TorchModule, exported),
        (Own, lambda folder: folder),
    ],
    ids=["bert", "albert", "exported", "own"],
)
def test_half_precision_takes_half_the_memory(handler, save, tmp_path):
    folder, held, clients = save(tmp_path), {}, []
    for precision in ("float32", "bfloat16"):
        before = live_tensor_bytes()
        clients.append(client_in(precision, handler, folder))
        held[precision] = live_tensor_bytes() - before
    assert 0.4 < held["bfloat16"] / held["float32"] < 0.6


def test_close_calls_keep_the_float32_weights():
    folder = folder_of("TextClassifier")
    expected = client_in("float32", TextClassifier, folder).predict(TEXTS)
    assert client_in("bfloat16", TextClassifier, folder, close_calls=99).predict(TEXTS) == expected


def test_an_accelerated_modules_other_calls_still_run_in_float32():
    model, rows = client_in("bfloat16", Own, ".").handler.model, torch.randn(2, 32)
    with torch.no_grad(), product_dtypes() as seen:
        np.testing.assert_allclose(model(input=rows), Network()(rows), atol=0.02)
        np.testing.assert_allclose(model.first(rows), Network().first(rows), atol=0.02)
    assert seen == {torch.float32}


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_float32_widens_a_script_that_was_saved_in_half(tmp_path):
    torch.jit.save(torch.jit.script(nn.Linear(2, 1).bfloat16()), tmp_path / "model.pt")
    assert len(client_in("float32", TorchModule, tmp_path).predict([[1.0, 2.0]])) == 1


def test_a_pipeline_names_the_precisions_that_it_takes():
    with pytest.raises(SetupError, match="tf32, bfloat16 or float16"):
        client_in("int8", AnyPipeline, text_model("BertForMaskedLM"))


@pytest.mark.parametrize("saved_in", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("handler", "architecture", "is_safe"),
    [
        (TextClassifier, "ConvBertForSequenceClassification", False),
        (TextClassifier, BERT, True),
        (TextGenerator, "GPT2LMHeadModel", True),
    ],
)
def test_half_precision_batches_only_models_that_ignore_padding(
    handler, architecture, is_safe, saved_in
):
    # With 0.03, padding changes ConvBERT's logits by less than bfloat16 rounds them.
    spread = 0.03 if (saved_in, is_safe) == (torch.float32, False) else 0.1
    folder = text_model(architecture, hidden_size=64, embedding_size=64, initializer_range=spread)
    model = getattr(transformers, architecture).from_pretrained(folder)
    model.to(saved_in).save_pretrained(folder)
    served = client_in("bfloat16", handler, folder).handler
    assert (served.model.dtype, served._pads_safely) == (torch.bfloat16, is_safe)


def test_hidden_states_come_back_in_float32():
    handler = client_in("bfloat16", TextClassifier, folder_of("TextClassifier")).handler
    inputs = handler.tokenizer(TEXTS, padding=True, return_tensors="pt")
    states = handler.model(**inputs, output_hidden_states=True).hidden_states
    assert {each.dtype for each in states} == {torch.float32}


def test_a_call_that_half_precision_lacks_is_retried_in_float32():
    class Spectrum(Network):
        def forward(self, rows):
            rows = super().forward(rows)
            return torch.fft.fft(rows).abs() if len(rows) > 3 else rows

    class Transforms(Own):
        def load(self, model_dir, device):
            return accelerate(Spectrum(), torch.randn(3, 32))

    model, rows = client_in("bfloat16", Transforms, ".").handler.model, torch.randn(4, 32)
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="shapes"):
            model(rows[:, :5])
        assert model._original is None
        np.testing.assert_allclose(model(rows), Spectrum()(rows), atol=0.1)
    assert model._original is not None
