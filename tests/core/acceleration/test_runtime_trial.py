"""The choice between torch and ONNX Runtime. Timing is replaced, to make tests repeatable."""

import copy
import json
import logging
import os
import shutil
from pathlib import Path

import pytest
import torch

from support.huggingface_models import TEXTS, close_to, pipeline, text_model
from surehand import TextClassifier
from surehand.core.acceleration import encoders, onnx_export, runtime_trial
from surehand.core.acceleration.plan import PREPARED
from surehand.core.engine.loading import Loader, ModelSpec
from surehand.core.engine.model_info import model_info_of
from surehand.core.model_config import ModelConfig
from surehand.testing import Client

TIMING = runtime_trial._speedup


def prepare(folder, handler=TextClassifier, **settings):
    """Load the model as `pack` does, and return the runtime that it reports."""
    config = ModelConfig({"device": "cpu", **settings})
    spec = ModelSpec(lambda: handler, folder, config, folder / PREPARED)
    return model_info_of(Loader(spec).engine()).runtime


def new_model():
    sizes = {"num_hidden_layers": 2, "initializer_range": 0.2, "intermediate_size": 2048}
    return Path(text_model("BertForSequenceClassification", **sizes))


@pytest.fixture(scope="module")
def packed():
    folder = new_model()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime_trial, "MIN_BYTES_FOR_TRIAL", 1)
        patch.setattr(runtime_trial, "_speedup", lambda *_: 1.5)
        assert prepare(folder) == "onnx"
    return folder


@pytest.fixture(autouse=True)
def onnx_calls(monkeypatch, caplog):
    """The calls that ONNX Runtime answers. Nothing is timed unless a test says how."""
    caplog.set_level(logging.INFO, "surehand")
    monkeypatch.setattr(runtime_trial, "MIN_BYTES_FOR_TRIAL", 1)
    monkeypatch.setattr(runtime_trial, "_speedup", lambda *_: pytest.fail("it was timed"))
    calls, call = [], runtime_trial.OnnxCopy.__call__
    monkeypatch.setattr(runtime_trial.OnnxCopy, "__call__", lambda *x: calls.append(1) or call(*x))
    return calls


def library_with(folder, change=None):
    library = copy.copy(pipeline("text-classification", str(folder)))
    library.model = copy.deepcopy(library.model)
    if change:
        change(library.model)
    return library


def uses_onnx(client, calls, expected):
    calls.clear()
    assert client.predict(TEXTS) == close_to(expected(TEXTS))
    return bool(calls)


def test_a_start_uses_packs_choice_without_exporting_or_timing(packed, onnx_calls, monkeypatch):
    monkeypatch.setattr(onnx_export, "export", None)
    assert uses_onnx(Client(TextClassifier, packed, device="cpu"), onnx_calls, library_with(packed))


def test_the_prepared_files_hold_no_weights(packed):
    prepared = sum(each.stat().st_size for each in (packed / PREPARED).rglob("*") if each.is_file())
    assert 0 < prepared < (packed / "model.safetensors").stat().st_size / 5


def test_torch_stays_if_it_was_as_fast(onnx_calls, monkeypatch, caplog):
    monkeypatch.setattr(runtime_trial, "_speedup", lambda *_: 1.01)
    folder = new_model()
    assert prepare(folder) == "eager"
    monkeypatch.setattr(onnx_export, "open_graph", None)
    caplog.clear()
    client = Client(TextClassifier, folder, device="cpu")
    assert not uses_onnx(client, onnx_calls, library_with(folder))
    assert "Running in torch. In a trial, ONNX Runtime was 1.01 times" in caplog.text


@pytest.mark.parametrize("speedup", [0.8, 1.3])
def test_another_kind_of_machine_times_them_again(speedup, packed, onnx_calls, monkeypatch):
    saved = (packed / PREPARED / "1-trial/trial.json").read_text()
    monkeypatch.setattr(runtime_trial, "_machine", lambda: "another")
    monkeypatch.setattr(runtime_trial, "_speedup", lambda *x: TIMING(*x) and speedup)
    client = Client(TextClassifier, packed, device="cpu")
    assert uses_onnx(client, onnx_calls, library_with(packed)) == (speedup > 1)
    assert (packed / PREPARED / "1-trial/trial.json").read_text() == saved


def test_setting_the_runtime_fixes_the_choice(packed, onnx_calls):
    client = Client(TextClassifier, packed, device="cpu", runtime="eager")
    assert not uses_onnx(client, onnx_calls, library_with(packed))


def test_it_runs_where_onnx_runtime_is_missing(packed, onnx_calls, monkeypatch, caplog):
    monkeypatch.setattr(runtime_trial, "find_spec", lambda _: None)
    client = Client(TextClassifier, packed, device="cpu")
    assert not uses_onnx(client, onnx_calls, library_with(packed))
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_model_that_is_not_packed_starts_without_a_trial(onnx_calls, caplog):
    client = Client(TextClassifier, folder := new_model(), device="cpu")
    assert not uses_onnx(client, onnx_calls, library_with(folder))
    assert "pack the model or set runtime to onnx" in caplog.text


@pytest.mark.parametrize("name", ["model.onnx", "trial.json", "weight-names.json"])
@pytest.mark.parametrize("content", ["", json.dumps(["x"])])
def test_a_damaged_file_costs_only_speed(name, content, packed, tmp_path, onnx_calls):
    folder = shutil.copytree(packed, tmp_path / "model")
    (folder / PREPARED / "1-trial" / name).write_text(content)
    client = Client(TextClassifier, folder, device="cpu")
    assert not uses_onnx(client, onnx_calls, library_with(packed))


def scale_a_weight(model):
    model.bert.encoder.layer[0].output.dense.weight.data.mul_(2)


def replace_an_activation(model):
    model.bert.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.ReLU()


def drop_a_layer(model):
    del model.bert.encoder.layer[1]


def hook_a_layer(model):
    model.bert.encoder.layer[0].output.dense.register_forward_hook(lambda *call: call[-1] * 2)


CHANGES = [scale_a_weight, replace_an_activation, drop_a_layer, hook_a_layer]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_load_that_pack_did_not_see_counts(change, packed, onnx_calls):
    class Changed(TextClassifier):
        def load(self, model_dir, device):
            change(model := super().load(model_dir, device))
            return model

    client = Client(Changed, packed, device="cpu")
    is_in_onnx = uses_onnx(client, onnx_calls, library_with(packed, change))
    assert is_in_onnx == (change is scale_a_weight)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_load_counts(change, packed, onnx_calls, caplog):
    client = Client(TextClassifier, packed, device="cpu")
    change(client.handler.model)
    assert not uses_onnx(client, onnx_calls, library_with(packed, change))
    assert "The model has changed" in caplog.text


def test_wide_chunks_and_forked_children_use_torch(packed, onnx_calls, monkeypatch):
    client, library = Client(TextClassifier, packed, device="cpu"), library_with(packed)
    with monkeypatch.context() as patch:
        patch.setattr(encoders, "_MAX_PAIRS_IN_ONNX", 3)
        assert not uses_onnx(client, onnx_calls, library)
    assert uses_onnx(client, onnx_calls, library)
    client.handler.model.forward._onnx_copy._pid = os.getppid()
    assert not uses_onnx(client, onnx_calls, library)


def test_a_copy_of_the_model_runs_in_torch(packed, onnx_calls):
    client = Client(TextClassifier, packed, device="cpu")
    client.handler.model = copy.deepcopy(client.handler.model)
    assert not uses_onnx(client, onnx_calls, library_with(packed))


def test_a_layer_with_code_of_its_own_keeps_the_model_in_torch(packed, onnx_calls):
    class Scaled(torch.nn.Module):
        settings = {"scale": 1}  # As PEFT keeps an adapter's scale.

        def forward(self, rows):
            return torch.nn.functional.gelu(rows) * self.settings["scale"]

    def change(model):
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn = Scaled()

    class Changed(TextClassifier):
        def load(self, model_dir, device):
            change(model := super().load(model_dir, device))
            return model

    client = Client(Changed, packed, device="cpu")
    Scaled.settings["scale"] = 3
    assert not uses_onnx(client, onnx_calls, library_with(packed, change))
