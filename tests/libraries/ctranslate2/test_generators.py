import threading
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch

from support.huggingface_models import TEXTS, text_model, tokenizer
from support.servers import pack
from support.stepping import SIZES, Steps, alone
from surehand import TextClassifier, TextGenerator, TextToText
from surehand.core.acceleration import ctranslate, precision
from surehand.core.acceleration.rotation import rotate_hidden_states
from surehand.core.errors import SetupError
from surehand.models.huggingface.generator_speed import converted_from
from surehand.models.huggingface.generators import TokenizedPrompt
from surehand.testing import Client

LLAMA, GPT2, T5 = "LlamaForCausalLM", "GPT2LMHeadModel", "T5ForConditionalGeneration"
TEXT = "the film was not good"


def saved(architecture, **sizes):
    words = tokenizer(framed=architecture == T5, eos_token="[SEP]", bos_token="[CLS]")
    return Path(text_model(architecture, words, **SIZES.get(architecture, {}) | sizes))


def load(folder, cls=TextGenerator, **settings):
    options = {"max_new_tokens_limit": 12}
    return Client(cls, folder, runtime="ctranslate2", options=options, **settings)


def torch_passes(steps):
    passes = []
    steps.handler.model.lm_head.register_forward_hook(lambda *_: passes.append(1))
    return passes


@cache
def steps_of(architecture):
    cls = TextToText if architecture == T5 else TextGenerator
    return Steps(load(saved(architecture), cls).handler)


@pytest.mark.parametrize("architecture", [LLAMA, GPT2, T5])
def test_a_caller_who_is_alone_gets_the_answer_of_generate_with_no_torch_pass(architecture):
    steps = steps_of(architecture)
    for text, limit in zip(TEXTS, (12, 1, 7, 12)):
        expected = alone(steps.handler, text, max_new_tokens=limit)
        passes = torch_passes(steps)
        item = steps.run(text, max_new_tokens=limit)
        assert not passes
        assert item.tokens == expected
        assert item.end.usage.completion_tokens == len(item.end.answer.sequences[0]) - len(
            item.state.sequence.start
        )
        assert item.end.usage.finish_reason == ("stop" if expected[-1] == 3 else "length")


@pytest.fixture
def one_token_a_step(monkeypatch):
    """Make CTranslate2 wait after each token, and yield what lets it go on, and its tokens."""
    decode, allowed, made = ctranslate.Converted.decode, threading.Semaphore(0), []

    def paced(self, *arguments, callback, **options):
        def wait(step):
            assert allowed.acquire(timeout=30)
            made.append(step.token_id)
            return callback(step)

        return decode(self, *arguments, callback=wait, **options)

    for architecture in (LLAMA, T5):
        steps_of(architecture)
    monkeypatch.setattr(ctranslate.Converted, "decode", paced)
    yield allowed, made
    allowed.release(100)


@pytest.mark.parametrize("architecture", [LLAMA, T5])
@pytest.mark.parametrize("head_start", [0, 3])
def test_an_answer_goes_on_in_a_batch_when_another_joins(
    architecture, head_start, one_token_a_step
):
    steps, (allowed, made) = steps_of(architecture), one_token_a_step
    first = steps.start(TEXT)
    for _ in range(head_start):
        allowed.release()
        steps.step()
    assert len(first.state.sequence.tokens) == head_start
    second = steps.start("who sang")
    steps.finish()
    assert len(made) == head_start
    assert first.tokens == alone(steps.handler, TEXT, max_new_tokens=12)
    assert second.tokens == alone(steps.handler, "who sang", max_new_tokens=12)


def test_a_caller_who_leaves_stops_it_within_a_token(one_token_a_step):
    steps, (allowed, made) = steps_of(LLAMA), one_token_a_step
    item = steps.start(TEXT)
    allowed.release()
    steps.step()
    steps.leave(item)
    allowed.release(100)
    steps.stepper.decoder._thread.submit(int).result()
    assert len(made) == 2


@pytest.mark.parametrize(
    "parameters",
    [
        {"repetition_penalty": 3.0},
        {"do_sample": True, "seed": 1, "temperature": 3.0},
        {"do_sample": True, "top_p": 0.0},
    ],
)
def test_what_it_cannot_do_runs_in_torch(parameters):
    steps = steps_of(LLAMA)
    passes = torch_passes(steps)
    assert steps.run(TEXT, **parameters).tokens == steps.run(TEXT, **parameters).tokens
    assert passes


def test_it_samples_with_the_temperature_and_top_k():
    steps = steps_of(LLAMA)
    ids = torch.tensor([steps.handler.preprocess(TEXT).tokens["input_ids"]])
    likeliest = steps.handler.model(ids).logits[0, -1].topk(3).indices.tolist()
    passes = torch_passes(steps)

    def sampled(temperature):
        asked = {"max_new_tokens": 1, "do_sample": True, "top_k": 3, "temperature": temperature}
        return {steps.run(TEXT, **asked).tokens[-1] for _ in range(60)}

    assert sampled(100.0) == set(likeliest)
    assert sampled(0.001) == {likeliest[0]}
    assert not passes


def test_a_stream_ends_at_its_stop_string():
    client = load(saved(LLAMA))
    whole = "".join(client.stream(TEXT))
    stop = whole[len(whole) // 2 :]
    assert "".join(client.stream(TEXT, stop=stop)) == whole[: whole.index(stop)] != whole


def test_its_error_ends_only_that_item(monkeypatch):
    steps = steps_of(LLAMA)
    with monkeypatch.context() as patch:
        patch.setattr(ctranslate.Converted, "decode", lambda *_, **__: 1 / 0)
        assert isinstance(steps.run(TEXT).end, ZeroDivisionError)
    assert steps.run(TEXT).tokens == alone(steps.handler, TEXT, max_new_tokens=12)


def test_the_rotation_changes_the_weights_and_not_the_answers():
    folder = saved(LLAMA, tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    network = Client(TextGenerator, folder).handler.model.requires_grad_(False)
    for weight in network.parameters():
        weight += torch.rand_like(weight) / 4  # Norms start as ones, and biases as zeros.
    ids, before = torch.tensor([[5, 6, 7]]), network.lm_head.weight.clone()
    expected = network(ids).logits
    rotate_hidden_states(network)
    assert not torch.allclose(network.lm_head.weight, before, atol=0.1)
    torch.testing.assert_close(network(ids).logits, expected, atol=1e-3, rtol=1e-3)


def test_pack_prepares_it_and_other_weights_are_noticed(tmp_path, caplog):
    flags = ("--set", "runtime=ctranslate2", "--set", "precision=int8")
    archive = pack(saved(LLAMA, initializer_range=0.1), tmp_path / "out", *flags)
    with zipfile.ZipFile(archive) as files:
        files.extractall(tmp_path)
    assert "ctranslate2==" in (tmp_path / "requirements.txt").read_text()
    caplog.set_level("INFO", "surehand")
    assert converted_from(load(tmp_path / "model", precision="int8").handler.model)
    assert "Preparing" not in caplog.text

    class Changed(TextGenerator):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            model.lm_head.weight.data *= 1.01
            return model

    assert converted_from(load(tmp_path / "model", Changed, precision="int8").handler.model)
    assert "prepared from other weights" in caplog.text


def test_wrong_answers_make_it_fall_back(monkeypatch, caplog):
    monkeypatch.setattr(ctranslate, "rotate_hidden_states", lambda n: n.lm_head.weight.data.neg_())
    client = load(saved(LLAMA), precision="int8")
    assert "away from the reference answers" in caplog.text
    assert client.predict([TEXT]) == load(saved(LLAMA)).predict([TEXT])


def test_a_model_that_it_does_not_convert_falls_back(caplog):
    assert load(saved("OlmoForCausalLM")).predict([TEXT])
    assert "CTranslate2 does not convert OlmoForCausalLM" in caplog.text


def test_other_handlers_refuse_it():
    class Own(TextGenerator):
        def predict(self, prompts):
            return super().predict(prompts)

    with pytest.raises(SetupError, match="its own predict"):
        load(saved(LLAMA), Own)
    with pytest.raises(SetupError, match="is for TextGenerator"):
        Client(TextClassifier, text_model("BertForSequenceClassification"), runtime="ctranslate2")


@pytest.mark.parametrize(
    ("ids", "settings"), [([3], {}), ([0, 3], {}), ([2, 9, 3], {"decoder_start_token_id": 5})]
)
def test_an_empty_text_and_a_target_language_get_the_answer_of_generate(ids, settings, monkeypatch):
    """A real T5 reads an empty text as its end token, and mBART starts with the language."""
    steps = steps_of(T5)
    prompt = TokenizedPrompt({"input_ids": ids}, "", tuple(settings.items()))
    monkeypatch.setattr(steps.handler, "preprocess", lambda _: prompt)
    assert steps.run("").tokens == alone(steps.handler, "", max_new_tokens=12, **settings)


def test_a_half_precision_checkpoint_converts_on_a_cpu_that_has_that_precision(monkeypatch):
    folder = saved(LLAMA)
    Client(TextGenerator, folder).handler.model.bfloat16().save_pretrained(folder)
    monkeypatch.setattr(precision, "unsupported_reason", lambda *_: None)
    assert converted_from(load(folder).handler.model)
