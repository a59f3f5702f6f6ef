"""The type and the device in which weights are loaded. The GPU is a stand-in."""

from pathlib import Path

import pytest
import torch
import transformers

from support.huggingface_models import edit_json, text_model, vision_model
from surehand import AnyPipeline, ImageClassifier, TextClassifier, TextGenerator
from surehand.core.acceleration.plan import AccelerationPlan, use_plan
from surehand.core.settings import Settings
from surehand.models.huggingface import pretrained
from surehand.testing import Client

GPU = "cuda:1"
BERT = "BertForSequenceClassification"


@pytest.fixture
def sent(monkeypatch):
    """For each module that is sent to the GPU: how, and in what type. It really stays put."""
    moves, move = [], torch.nn.Module.to
    load = transformers.PreTrainedModel.from_pretrained.__func__

    def to(module, target, *others):
        if str(target) != GPU:
            return move(module, target, *others)
        moves.append(("to", next(module.parameters()).dtype))
        return module

    def from_pretrained(cls, *arguments, device_map=None, **keywords):
        model, info = load(cls, *arguments, **keywords)
        if device_map:
            model.hf_device_map = device_map  # As transformers 4 does.
            moves.append((device_map[""], model.dtype))
        return model, info

    monkeypatch.setattr(torch.nn.Module, "to", to)
    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "from_pretrained", classmethod(from_pretrained))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    return moves


def load_on_the_gpu(cls, folder, precision="native"):
    handler = cls()
    handler.device, handler.options = GPU, {}
    with use_plan(AccelerationPlan(Settings(precision=precision), GPU)):
        return handler.load(folder, GPU)


@pytest.mark.parametrize("has_accelerate", [True, False])
@pytest.mark.parametrize(
    ("handler", "architecture"),
    [(TextGenerator, "GPT2LMHeadModel"), (TextClassifier, BERT), (AnyPipeline, "BertForMaskedLM")],
)
def test_weights_load_onto_the_gpu(handler, architecture, has_accelerate, sent, monkeypatch):
    monkeypatch.setattr(pretrained, "find_spec", lambda _: has_accelerate, raising=False)
    load_on_the_gpu(handler, Path(text_model(architecture)))
    assert sent[0] == (GPU if has_accelerate else "to", torch.float32)


@pytest.mark.parametrize(
    ("handler", "save"),
    [
        (TextGenerator, lambda: text_model("GPT2LMHeadModel")),
        (TextClassifier, lambda: text_model(BERT, initializer_range=0.1)),
        (ImageClassifier, lambda: vision_model("ViTForImageClassification", initializer_range=0.1)),
    ],
)
def test_in_half_precision_the_gpu_never_gets_float32_weights(handler, save, sent):
    load_on_the_gpu(handler, Path(save()), "bfloat16")
    assert [dtype for _, dtype in sent] == [torch.bfloat16]


@pytest.mark.usefixtures("sent")
def test_a_quantised_model_never_waits_on_the_cpu_for_a_probe():
    folder = Path(text_model(BERT))
    with use_plan(AccelerationPlan(Settings(precision="bfloat16"), GPU)):
        assert pretrained.first_device(folder, is_probed=True) == "cpu"
        edit_json(folder / "config.json", quantization_config={"quant_method": "gptq"})
        assert pretrained.first_device(folder, is_probed=True) == GPU


@pytest.mark.parametrize(
    ("precision", "has_instructions", "memory", "dtype"),
    [
        ("native", True, 2**30, torch.bfloat16),
        ("native", False, 2**30, torch.float32),
        ("native", False, 1000, torch.bfloat16),
        ("float32", True, 2**30, torch.float32),
    ],
)
@pytest.mark.parametrize(
    ("handler", "architecture"), [(TextGenerator, "GPT2LMHeadModel"), (TextClassifier, BERT)]
)
def test_a_bfloat16_checkpoint(
    handler, architecture, precision, has_instructions, memory, dtype, tmp_path, monkeypatch
):
    monkeypatch.setattr("surehand.core.acceleration.backends._cpu_has", lambda _: has_instructions)
    monkeypatch.setattr("surehand.core.acceleration.precision.usable_memory", lambda: memory)
    source = text_model(architecture)
    getattr(transformers, architecture).from_pretrained(source).bfloat16().save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    assert Client(handler, tmp_path, precision=precision).handler.model.dtype == dtype


def test_in_half_precision_a_subclass_s_load_gets_a_placed_model(sent):
    class Own(TextClassifier):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            assert sent
            return model

    model = load_on_the_gpu(Own, Path(text_model(BERT, initializer_range=0.1)), "bfloat16")
    assert model.dtype == torch.bfloat16
