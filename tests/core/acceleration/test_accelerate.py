import logging
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from support import simple_models
from support.huggingface_models import TEXTS, close_to, text_model
from support.servers import pack, serve
from surehand import (
    Handler,
    SimpleClassifier,
    TextClassifier,
    TextGenerator,
    TokenClassifier,
    TorchModule,
    accelerate,
)
from surehand.cli.ports import Address
from surehand.cli.progress import StartupProgress
from surehand.core.acceleration import backends
from surehand.core.acceleration.accelerate import Accelerated
from surehand.core.acceleration.plan import PREPARED
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.model_info import model_info_of
from surehand.core.model_config import ModelConfig
from surehand.testing import Client, RequestError, SetupError

ROWS = np.random.default_rng(0).normal(size=(5, 32)).tolist()
ONNX, INT8 = {"runtime": "onnx"}, {"precision": "int8"}
BFLOAT16, FLOAT16 = {"precision": "bfloat16"}, {"precision": "float16"}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8, bias=False)).eval()


EXPECTED = network()(torch.tensor(ROWS)).detach().numpy()


class Own(Handler):
    def load(self, model_dir, device):
        return accelerate(network(), torch.linspace(-2, 2, 96).reshape(3, 32))

    def predict(self, rows):
        return self.model(torch.tensor(rows, device=self.device))


@pytest.fixture
def any_cpu(monkeypatch):
    """torch emulates half precision where there are no instructions for it."""
    monkeypatch.setattr(backends, "_cpu_has", lambda _: True)


@pytest.fixture(scope="module")
def classifier():
    return text_model("BertForSequenceClassification", num_hidden_layers=2, initializer_range=0.2)


def logits(predict):
    answers = predict(TEXTS, top_k=None, function_to_apply="none")
    return np.array(
        [[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in answers]
    )


def prepare(folder, **settings):
    Loader(ModelSpec(lambda: Own, folder, ModelConfig(settings), folder / PREPARED)).engine()


def test_the_default_settings_leave_a_module_alone():
    assert type(Client(Own).handler.model) is nn.Sequential


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [
        (ONNX, 0, 1e-5),
        (INT8, 1e-4, 0.03),
        (ONNX | INT8, 1e-4, 0.03),
        (BFLOAT16, 1e-4, 0.02),
        (FLOAT16, 1e-5, 0.002),
        pytest.param({"runtime": "compile"}, 0, 1e-5, marks=pytest.mark.slow),
    ],
)
@pytest.mark.usefixtures("any_cpu")
def test_a_users_module_in_each_runtime_and_precision(settings, least, most, caplog):
    client = Client(Own, device="cpu", **settings)
    assert isinstance(client.handler.model, Accelerated)
    assert least <= abs(client.predict(ROWS) - EXPECTED).max() <= most
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.slow
def test_more_modules_are_compiled_than_torch_would_recompile_one(monkeypatch):
    graphs, compile_with = [], torch.compile
    count = torch._dynamo.config.recompile_limit + 1

    class Ensemble(Own):
        def load(self, model_dir, device):
            members = [nn.Sequential(*[nn.Tanh()] * (depth + 1)) for depth in range(count)]
            return nn.Sequential(*(accelerate(each, torch.ones(3, 32)) for each in members))

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *x, **y: compile_with(*x, **y, backend=backend))
    Client(Ensemble, device="cpu", runtime="compile")
    assert len({graph.code for graph in graphs}) >= count


@pytest.mark.parametrize("settings", [INT8, ONNX | INT8])
def test_in_int8_one_large_input_leaves_bits_for_the_others(settings):
    rows, module = torch.tensor(ROWS), network()
    rows[:, 0], module[0].weight.data[:, 0] = 200, 0.001

    class Lopsided(Own):
        def load(self, model_dir, device):
            return accelerate(module, rows[:2])

    client = Client(Lopsided, device="cpu", **settings)
    assert isinstance(client.handler.model, Accelerated)
    np.testing.assert_allclose(client.predict(rows.tolist()), module(rows).detach(), atol=0.03)


@pytest.mark.parametrize("settings", [INT8, ONNX | INT8])
def test_in_int8_an_answer_does_not_depend_on_its_neighbours(settings):
    client = Client(Own, device="cpu", **settings)
    beside_an_outlier = client.predict([ROWS[0], [1000.0] * 32])[0]
    assert beside_an_outlier == pytest.approx(client.predict(ROWS[:1])[0], abs=1e-6)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *(("Bert", each) for each in (ONNX, INT8, ONNX | INT8, BFLOAT16)),
        *(("Albert", each) for each in (ONNX, INT8, BFLOAT16)),
    ],
)
@pytest.mark.usefixtures("any_cpu")
def test_a_text_classifier_in_or_out_of_the_bert_family(architecture, settings, caplog):
    name = f"{architecture}ForSequenceClassification"
    folder = text_model(name, num_hidden_layers=2, initializer_range=0.2)
    expected = logits(Client(TextClassifier, folder).predict)
    with caplog.at_level(logging.INFO, "surehand"):
        error = abs(
            logits(Client(TextClassifier, folder, device="cpu", **settings).predict) - expected
        )
    assert error.max() < 1e-4 if settings is ONNX else 1e-4 < error.max() < 0.1
    assert "is near enough to the reference answers" in caplog.text
    assert "float32" not in caplog.text
    assert "one at a time" not in caplog.text


def test_an_encoder_is_exported_with_the_quick_operators(classifier, tmp_path):
    import onnx

    config = ModelConfig({"device": "cpu", **ONNX, **INT8})
    Loader(ModelSpec(lambda: TextClassifier, Path(classifier), config, tmp_path)).engine()
    nodes = onnx.load(next(tmp_path.glob("*/model.onnx"))).graph.node
    assert [each.op_type for each in nodes].count("MultiHeadAttention") == 2
    assert [each.attribute[0].s for each in nodes if each.op_type == "Gelu"] == [b"tanh"] * 2


def test_only_close_calls_get_float32s_answer(classifier):
    expected = logits(Client(TextClassifier, classifier).predict)
    rough = logits(Client(TextClassifier, classifier, device="cpu", **INT8).predict)
    gaps = abs(rough[:, 0] - rough[:, 1])
    margin = float(np.sort(gaps)[1:3].mean())
    got = logits(
        Client(TextClassifier, classifier, device="cpu", close_calls=margin, **INT8).predict
    )
    assert (abs(got - expected).max(1) < 1e-5).tolist() == (gaps < margin).tolist()


@pytest.mark.parametrize("saved", ["script", "export"])
@pytest.mark.parametrize("settings", [ONNX, ONNX | INT8, BFLOAT16])
@pytest.mark.usefixtures("any_cpu")
def test_a_saved_module(saved, settings, tmp_path, caplog):
    example = torch.tensor(ROWS)
    if saved == "script":
        torch.jit.save(torch.jit.trace(network(), example), tmp_path / "model.pt")
    else:
        program = torch.export.export(
            network(), (example,), dynamic_shapes=[{0: torch.export.Dim("n")}]
        )
        torch.export.save(program, tmp_path / "model.pt2")

    class WithExample(TorchModule):
        examples = ROWS[:1]

    client = Client(WithExample, tmp_path, device="cpu", **settings)
    assert isinstance(client.handler.model, Accelerated)
    np.testing.assert_allclose(client.predict(ROWS), EXPECTED, atol=0.03)
    with pytest.raises(RequestError) as refusal:
        client.predict([[1.0, 2.0]])
    assert refusal.value.status == 400
    assert "float32" not in "".join(each.message for each in caplog.records if each.levelno > 20)


@pytest.mark.parametrize(
    ("handler", "architecture", "settings", "message"),
    [
        (TextGenerator, "GPT2LMHeadModel", {"runtime": "compile"}, "eager, onnx or ctranslate2"),
        (TokenClassifier, "BertForTokenClassification", INT8 | {"close_calls": 1}, "close_calls"),
        (Own, None, ONNX | BFLOAT16, "takes native, float32, int8"),
        (Own, None, {"close_calls": 1}, "close_calls needs precision"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_an_error(handler, architecture, settings, message):
    with pytest.raises(SetupError, match=message):
        Client(handler, text_model(architecture) if architecture else ".", **settings)


@pytest.mark.parametrize(
    ("settings", "name", "reason"),
    [(BFLOAT16, "_cpu_has", "no bfloat16 instructions"), (ONNX, "find_spec", "not installed")],
)
def test_a_machine_that_lacks_something_runs_float32(settings, name, reason, monkeypatch, caplog):
    monkeypatch.setattr(backends, name, lambda _: None)
    np.testing.assert_allclose(Client(Own, device="cpu", **settings).predict(ROWS), EXPECTED, 1e-5)
    assert reason in caplog.text


def test_a_fallback_shows_in_what_serve_prints(monkeypatch, capsys):
    monkeypatch.setattr(backends, "_cpu_has", lambda _: False)
    announcer = StartupProgress(["plain", "halved"], "the built-in server")
    announcer.addresses = (Address("127.0.0.1", 1),) * 2
    for name, settings in (("plain", {}), ("halved", BFLOAT16)):
        spec = ModelSpec(lambda: Own, Path(), ModelConfig({"device": "cpu", **settings}))
        announcer.loaded(name, 1, model_info_of(Loader(spec).engine()).summary())
    plain, halved = " ".join("".join(capsys.readouterr()).split()).split("Serving")[1:3]
    assert "Warning" not in plain
    assert "not in runtime eager with precision bfloat16: this CPU has no bfloat16" in halved


def test_sums_that_saturate_on_the_serving_machine_are_caught(tmp_path, monkeypatch, caplog):
    prepare(tmp_path, device="cpu", **INT8)
    monkeypatch.setattr(backends, "prepare", None)  # Nothing may be quantised again.
    assert isinstance(Client(Own, tmp_path, device="cpu", **INT8).handler.model, Accelerated)
    exact = torch.ops.onednn.qlinear_pointwise
    monkeypatch.setattr(torch.ops.onednn, "qlinear_pointwise", lambda *x: exact(*x).clamp(-9, 9))
    client = Client(Own, tmp_path, device="cpu", **INT8)
    np.testing.assert_allclose(client.predict(ROWS), EXPECTED, 1e-5)
    assert "away from the reference answers" in caplog.text


def test_a_trace_that_keeps_its_batch_size_is_caught(caplog):
    class Counting(nn.Module):
        def forward(self, rows):
            return rows / len(rows.tolist())

    class Counts(Own):
        def load(self, model_dir, device):
            return accelerate(Counting(), torch.ones(3, 2))

    assert Client(Counts, device="cpu", **ONNX).predict([[4.0, 2.0]]) == [[4, 2]]
    assert "Falling back to float32" in caplog.text


def test_a_call_unlike_the_example_gets_the_modules_own_answer(caplog):
    model = Client(Own, device="cpu", **INT8).handler.model
    np.testing.assert_allclose(model(input=torch.tensor(ROWS)).detach(), EXPECTED, 1e-5)
    assert "not those of the example" in caplog.text


@pytest.mark.slow
def test_an_archive_carries_its_export_to_both_servers(classifier, tmp_path):
    archive = pack(classifier, tmp_path, "--set", "runtime=onnx", "--set", "precision=int8")
    with zipfile.ZipFile(archive) as content:
        names = {Path(name).name for name in content.namelist() if PREPARED in name}
        assert "onnxruntime==" in content.read("requirements.txt").decode()
    assert {"model.onnx", "references.pt"} <= names
    expected = logits(Client(TextClassifier, classifier, device="cpu", **ONNX, **INT8).predict)
    for host in ("kserve", "torchserve"):
        with serve(archive, host=host) as server:
            np.testing.assert_allclose(logits(server.predict), expected, atol=1e-5)
            assert "Preparing" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["roberta", "mobilebert"])
def test_a_simpletransformers_classifier_on_onnx_runtime(architecture, caplog):
    folder, texts = simple_models.classifier(architecture)[1], simple_models.sentences(2, 5, 20)
    with caplog.at_level(logging.INFO, "surehand"):
        answers = Client(SimpleClassifier, folder, device="cpu", **ONNX).predict(texts)
    assert answers == close_to(Client(SimpleClassifier, folder).predict(texts))
    assert "is near enough to the reference answers" in caplog.text
    assert "eager float32" not in caplog.text


def test_files_that_were_prepared_from_other_weights_are_not_served(tmp_path, caplog):
    class Retrained(Own):
        def load(self, model_dir, device):
            module = network()
            module[2].weight.data *= -1
            return accelerate(module, torch.linspace(-2, 2, 96).reshape(3, 32))

    prepare(tmp_path, **INT8)
    answers = Client(Retrained, tmp_path, **INT8).predict(ROWS)
    np.testing.assert_allclose(answers, -EXPECTED, atol=0.05)
    assert "other weights" in caplog.text
