import platform

import pytest
import torch
import transformers

from support.huggingface_models import TEXTS, text_model
from support.stepping import Steps
from surehand import TextGenerator, TextToText, accelerate
from surehand.core.acceleration import decoder_kernels, decoders
from surehand.core.acceleration.references import relative_error
from surehand.testing import Client

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="FBGEMM needs x86")

LLAMA, T5 = "LlamaForCausalLM", "T5ForConditionalGeneration"
SIZES = {LLAMA: {"attention_bias": True}, "GPT2LMHeadModel": {}, T5: {"d_ff": 32}}


def load(architecture, cls=None, **settings):
    folder = text_model(architecture, hidden_size=32, initializer_range=0.1, **SIZES[architecture])
    cls = cls or (TextToText if architecture == T5 else TextGenerator)
    settings = {"runtime": "eager", **settings}
    return Client(cls, folder, device="cpu", options={"max_new_tokens_limit": 4}, **settings)


def logits(client):
    network = client.handler.model
    return decoders.logits_of(network, decoders.text_inputs(network, [5, 6, 7], [2, 8, 9, 10]))


@pytest.mark.parametrize("has_vnni", [False, decoder_kernels.cpu_has_vnni()])
def test_int8_copes_with_a_large_channel_and_no_row_affects_another(has_vnni, monkeypatch):
    monkeypatch.setattr(decoder_kernels, "cpu_has_vnni", lambda: has_vnni)
    torch.manual_seed(0)
    weight, rows = torch.randn(48, 128), torch.randn(3, 128)
    weight[:, 5], rows[:, 5] = 0, 60
    kernel = decoder_kernels.int8_kernel(weight)
    for some in (rows, rows[:1]):
        assert relative_error([kernel(some)], [some @ weight.T]) < 0.11
    beside_huge = kernel(torch.cat([rows, rows * 1e6, rows * 0]))
    # On some CPUs, rounding depends on the number of rows, so keep that the same.
    assert torch.equal(beside_huge[:3], kernel(rows.repeat(3, 1))[:3])
    assert beside_huge[6:].abs().max() < 1e-9


@pytest.mark.parametrize("saved_in", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [1, 1e6])
def test_packed_weights_compute_in_float32(saved_in, size):
    torch.manual_seed(0)
    weight, rows = (torch.randn(48, 64) * size).to(saved_in).float(), torch.randn(2, 3, 64)
    kernel = decoder_kernels.float32_kernel(weight)
    for some in (rows, rows[:1, :1]):
        assert relative_error([kernel(some)], [some @ weight.T]) < 1e-6


@pytest.mark.parametrize("architecture", SIZES)
def test_a_generator_in_int8_takes_steps_and_beams(architecture, caplog):
    client = load(architecture, precision="int8")
    assert "Falling back" not in caplog.text
    assert 1e-4 < relative_error([logits(client)], [logits(load(architecture))]) < 0.05
    assert Steps(client.handler).run(TEXTS[0]).tokens
    assert len(client.predict(TEXTS, num_beams=2)) == len(TEXTS)


@pytest.mark.parametrize("architecture", SIZES)
def test_a_packed_generator_keeps_its_answers(architecture, monkeypatch, caplog):
    plain = load(architecture)
    monkeypatch.setattr(decoders, "MIN_PACKED_WEIGHTS", 1)
    monkeypatch.setattr(decoders, "is_faster", lambda *_: True)
    caplog.set_level("INFO", "surehand")
    packed = load(architecture)
    assert "Packed the weights" in caplog.text
    assert relative_error([logits(packed)], [logits(plain)]) < 1e-5
    for beams in (1, 2):
        assert packed.predict(TEXTS, num_beams=beams) == plain.predict(TEXTS, num_beams=beams)


def test_a_model_that_reads_its_weights_in_cached_steps_falls_back(monkeypatch, caplog):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    forward = mlp.forward

    def reads_weights(self, rows):
        return forward(self, rows) + (0 * self.up_proj.weight.sum() if rows.shape[1] == 1 else 0)

    monkeypatch.setattr(mlp, "forward", reads_weights)
    client = load(LLAMA, precision="int8")
    assert "Falling back to float32" in caplog.text
    assert torch.equal(logits(client), logits(load(LLAMA)))


@pytest.mark.parametrize("settings", [{"precision": "int8"}, {"runtime": "onnx"}], ids=str)
def test_a_subclass_that_calls_accelerate_speeds_up_only_its_own_module(settings):
    class Own(TextGenerator):
        def load(self, model_dir, device):
            self.scorer = accelerate(torch.nn.Linear(32, 32), torch.ones(2, 32))
            return super().load(model_dir, device)

    assert torch.equal(logits(load(LLAMA, Own, **settings)), logits(load(LLAMA)))
