"""TF32 and half precision: they are used, they keep the answers, and half saves memory."""

import gc
import os
import shutil

import pytest
import torch
import transformers

from ready_made import CASES, MILD, LinearLayers, answers_on_the_cpu, ask, leaves, load
from support.huggingface_models import TEXTS, record_passes, text_model
from support.simple_models import change_saved_args, classifier, sentences
from surehand import Embedder, Handler, SimpleClassifier, TextClassifier, TextGenerator
from surehand.testing import Client

pytestmark = pytest.mark.gpu

DTYPES = {"tf32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
ARCHITECTURES = {
    TextClassifier: "BertForSequenceClassification",
    TextGenerator: "GPT2LMHeadModel",
    Embedder: "BertModel",
}
# A scripted file has no example input. The others have weights large enough to fall back.
NAMES = [name for name in CASES if "scripted" not in name and "Simple" not in name]
NAMES.append("SimpleRepresentation")


def is_ampere_or_later(device):
    return device != "cpu" and torch.cuda.get_device_capability(device) >= (8, 0)


@pytest.fixture(autouse=True)
def _tf32_off_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(autouse=True)
def _any_cpu_runs_half_precision(monkeypatch):
    """torch emulates it where the instructions are missing, so a rehearsal need not fall back."""
    monkeypatch.setattr("surehand.core.acceleration.backends._cpu_has", lambda precision: True)


@pytest.fixture(params=DTYPES)
def precision(request, device):
    if request.param != "float16" and device != "cpu" and not is_ampere_or_later(device):
        pytest.skip(f"this GPU has no {request.param}")
    return request.param


def predict(client, texts):
    """By default each prompt may fill the context, so those of different lengths run apart."""
    limit = {"max_new_tokens": 2} if isinstance(client.handler, TextGenerator) else {}
    return client.predict(texts, **limit)


def numbers(answers):
    return [each for each in leaves(answers) if isinstance(each, float)]


@pytest.mark.parametrize("name", NAMES)
def test_each_handler_runs_in_each_precision(name, precision, device, caplog):
    expected = answers_on_the_cpu(name)
    client = load(name, device, precision=precision)
    answers = ask(client, name)
    with LinearLayers() as layers:
        ask(client, name)
    assert (layers.devices, DTYPES[precision] in layers.dtypes) == ({device}, True)
    assert ("Falling back" in caplog.text) == (device == "cpu" and precision == "tf32")
    assert numbers(answers) == pytest.approx(numbers(expected), abs=0.05, rel=0.05)
    assert [type(each) for each in leaves(answers)] == [type(each) for each in leaves(expected)]


def test_only_tf32_rounds_the_products_of_a_handler_s_own_code(device):
    class Multiplies(Handler):
        def predict(self, items):
            matrix = torch.randn(512, 512, device=self.device)
            exact = matrix.double() @ matrix.double()
            return [(matrix @ matrix - exact).norm() / exact.norm()]

    rounds = [
        Client(Multiplies, device=device, precision=precision).predict([0])[0] > 2e-5
        for precision in ("native", "tf32", "native")
    ]
    assert rounds == [False, is_ampere_or_later(device), False]


@pytest.mark.parametrize("set_by", ["the setting", "the handler"])
@pytest.mark.parametrize("handler", [TextClassifier, TextGenerator])
def test_texts_still_share_a_pass_under_tf32(handler, set_by, device):
    folder = text_model(ARCHITECTURES[handler], hidden_size=256, num_hidden_layers=4, **MILD)

    class TurnsItOn(handler):
        def load(self, model_dir, device):
            torch.set_float32_matmul_precision("high")  # Importing TorchServe's handlers does this.
            return super().load(model_dir, device)

    if set_by == "the setting":
        client = Client(handler, folder, device=device, precision="tf32")
    else:
        client = Client(TurnsItOn, folder, device=device)
    predict(client, TEXTS)
    rows = record_passes(client.handler.model)
    predict(client, TEXTS)
    assert min(rows) > 1


def bytes_in_use(device):
    gc.collect()
    if device != "cpu":
        return torch.cuda.memory_allocated(device)
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter)]
    storages = [each.untyped_storage() for each in tensors if not each.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.parametrize("handler", ARCHITECTURES)
def test_half_precision_takes_less_memory_than_float32(handler, device):
    sizes = {"vocab_size": 100_000, "hidden_size": 64, "initializer_range": 0.02}
    folder = text_model(ARCHITECTURES[handler], **sizes)

    def bytes_taken(precision):
        before = bytes_in_use(device)
        client = Client(handler, folder, device=device, precision=precision)
        predict(client, TEXTS[:1])
        return bytes_in_use(device) - before

    # The first call in each type also allocates cuBLAS's workspace, which is never freed.
    _, _, full, half = map(bytes_taken, ["float32", "float16"] * 2)
    assert 0.4 * full < half < 0.6 * full


@pytest.mark.parametrize("handler", ARCHITECTURES)
def test_native_keeps_a_bfloat16_checkpoint(handler, device):
    folder = text_model(ARCHITECTURES[handler], **MILD)
    model = getattr(transformers, ARCHITECTURES[handler]).from_pretrained(folder)
    model.bfloat16().save_pretrained(folder)
    client = Client(handler, folder, device=device)
    with LinearLayers() as layers:
        predict(client, TEXTS)
    assert (layers.devices, layers.dtypes) == ({device}, {torch.bfloat16})


def test_simpletransformers_saved_fp16_applies_only_on_a_gpu(device):
    pytest.importorskip("simpletransformers")
    _, folder = classifier()
    change_saved_args(folder, fp16=True)
    client, dtypes = Client(SimpleClassifier, folder, device=device), set()
    head = client.handler.model.model.classifier
    head.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    client.predict(sentences(3, 9))
    assert dtypes == {torch.float32 if device == "cpu" else torch.float16}


def test_a_compiled_model_keeps_its_answers(device, caplog):
    """Triton needs a C compiler. On a CPU, the tests of acceleration cover compiling."""
    if device != "cpu" and not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        pytest.skip("there is no C compiler")
    runtime = "eager" if device == "cpu" else "compile"
    answers = ask(load("TextClassifier", device, runtime=runtime), "TextClassifier")
    assert leaves(answers) == pytest.approx(leaves(answers_on_the_cpu("TextClassifier")), abs=1e-3)
    assert "float32" not in caplog.text
