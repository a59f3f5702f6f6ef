"""Generators in ONNX Runtime. test_continuous_batching.py has rows that join and leave there."""

import copy
import subprocess
import sys
import textwrap
import zipfile

import pytest
import torch

from support.huggingface_models import TEXTS, text_model, tokenizer
from support.servers import pack, serve
from support.stepping import ONNX_SIZES, Steps, alone, load
from support.tabular_models import onnx_model
from surehand import TextGenerator
from surehand.core.acceleration import references
from surehand.core.acceleration.onnx_graph import Graph
from surehand.core.acceleration.references import relative_error
from surehand.core.errors import SetupError
from surehand.models.huggingface.decoding.onnx import choice
from surehand.models.huggingface.decoding.passes import Row
from surehand.models.huggingface.generator_speed import onnx_copy_of
from surehand.testing import Client

LLAMA, T5 = "LlamaForCausalLM", "T5ForConditionalGeneration"
ONNX = {"runtime": "onnx"}


def loaded(architecture=LLAMA, cls=None, sizes=None, settings=None, **generation):
    """With no `settings`, the handler chooses its runtime."""
    sizes = ONNX_SIZES.get(architecture, {}) | (sizes or {})
    settings = {"device": "cpu", **(settings or {})}
    return load(architecture, cls, sizes, settings=settings, eos_token_id=None, **generation)


def passes_of(handler):
    copied = onnx_copy_of(handler, handler.model)
    return copied and copied.passes


def answers(handler, texts=TEXTS, new_tokens=8):
    steps = Steps(handler)
    items = [steps.start(text, max_new_tokens=new_tokens) for text in texts]
    steps.finish()
    return [item.tokens for item in items]


def wanted(handler, texts=TEXTS, new_tokens=8):
    return [alone(handler, text, max_new_tokens=new_tokens) for text in texts]


@pytest.mark.parametrize("architecture", [LLAMA, T5])
def test_it_is_the_default_and_torch_then_runs_no_pass(architecture, monkeypatch):
    handler = loaded(architecture)
    expected = wanted(handler)
    monkeypatch.setattr(torch.nn.Linear, "forward", None)
    assert answers(handler) == expected
    assert len({tuple(row[-8:]) for row in expected}) > 1


@pytest.mark.parametrize("architecture", [LLAMA, T5])
def test_greedy_decoding_needs_no_logits_until_a_setting_reads_them(architecture):
    handler = loaded(architecture)
    passes_of(handler)._head._logits = None
    assert answers(handler) == wanted(handler)
    for parameters in ({"repetition_penalty": 1.5}, {"do_sample": True, "top_k": 0}):
        assert isinstance(Steps(handler).run(TEXTS[0], **parameters).end, AttributeError)


def test_runtime_eager_turns_it_off():
    assert not passes_of(loaded(settings={"runtime": "eager"}))


class OwnPrompts(TextGenerator):
    def preprocess(self, text):
        return super().preprocess(text.upper())


class OwnAnswers(TextGenerator):
    def postprocess(self, result):
        return result.sequences


class Hooked(TextGenerator):
    def load(self, model_dir, device):
        model = super().load(model_dir, device)
        model.lm_head.register_forward_hook(lambda *_: None)  # No trial could show what it does.
        return model


@pytest.mark.parametrize(
    "arguments",
    [
        {"cls": OwnPrompts},
        {"cls": OwnAnswers},
        {"cls": Hooked},
        {"num_beams": 2},
        {"architecture": "GPT2LMHeadModel"},
    ],
)
def test_otherwise_torch_is_chosen_and_the_log_says_why(arguments, caplog):
    caplog.set_level("INFO", "surehand")
    assert not passes_of(loaded(**arguments))
    assert "Decoding in torch, not in ONNX Runtime: " in caplog.text
    assert "Falling back" not in caplog.text


def test_a_large_model_takes_it_only_in_int8_or_when_asked(monkeypatch):
    monkeypatch.setattr(choice, "_MAX_FLOAT32_WEIGHTS", 1000)
    small_weights = {"initializer_range": 0.1}
    assert not passes_of(loaded())
    assert passes_of(loaded(settings=ONNX))
    assert passes_of(loaded(sizes=small_weights, settings={"precision": "int8"}))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"architecture": "GPT2LMHeadModel"}, "no ONNX graph for GPT2LMHeadModel"),
        ({"cls": Hooked}, "has hooks, adapters or layers"),
        ({"architecture": "MistralForCausalLM", "sizes": {"sliding_window": 40}}, "sliding window"),
        ({"sizes": {"head_dim": 8}}, "heads of size 8"),
        ({"sizes": {"hidden_act": "mish"}}, "activation is mish"),
        ({"sizes": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}}, "longest text"),
    ],
)
def test_a_model_that_has_no_graph_falls_back_and_says_why(arguments, reason, caplog):
    handler = loaded(**arguments, settings=ONNX)
    assert not passes_of(handler)
    assert "Falling back to float32 from runtime onnx" in caplog.text
    assert reason in caplog.text


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_it_runs_in_torch_where_a_package_is_missing(package, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, package, None)
    handler = loaded(settings=ONNX)
    assert f"{package} is not installed" in caplog.text
    assert answers(handler) == wanted(handler)


def test_a_layer_that_computes_something_else_is_found_out_at_load(caplog):
    class Swapped(TextGenerator):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            model.model.layers[1].mlp.act_fn = torch.nn.ReLU().eval()
            return model

    assert not passes_of(loaded(cls=Swapped, settings=ONNX))
    assert "differ from those of generate" in caplog.text


def test_weights_that_load_changes_are_the_ones_that_run():
    class Changed(TextGenerator):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            model.model.layers[0].mlp.up_proj.weight.data.neg_()
            return model

    handler = loaded(cls=Changed)
    assert passes_of(handler)
    assert answers(handler) == wanted(handler) != wanted(loaded())


def test_a_predict_of_ones_own_cannot_use_it():
    class Own(TextGenerator):
        def predict(self, prompts):
            return super().predict(prompts)

    with pytest.raises(SetupError, match="Set runtime to eager"):
        loaded(cls=Own, settings=ONNX)


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: mlp.up_proj.weight.data.neg_(),
        lambda mlp: mlp.up_proj.weight.detach()[1:].neg_(),
        lambda mlp: setattr(mlp.up_proj.weight, "data", -mlp.up_proj.weight.data),
        lambda mlp: setattr(mlp.up_proj, "weight", torch.nn.Parameter(-mlp.up_proj.weight)),
        lambda mlp: setattr(mlp, "act_fn", torch.nn.Tanh()),
        lambda mlp: setattr(mlp, "forward", torch.neg),
        lambda mlp: mlp.register_forward_hook(lambda _, __, rows: -rows),
    ],
)
def test_a_change_after_load_is_not_bypassed(change, caplog):
    handler = loaded()
    stepper, before = Steps(handler).stepper, wanted(handler)
    assert stepper.takes({})
    change(handler.model.model.layers[0].mlp)
    assert wanted(handler) != before
    assert not stepper.takes({})
    assert "The model has changed" in caplog.text


@pytest.mark.parametrize("architecture", [LLAMA, T5])
def test_long_prompts_and_answers_outgrow_their_first_tables_and_caches(architecture):
    words = tokenizer(framed=architecture == T5, limit=600)
    sizes = ONNX_SIZES[architecture] | {"max_position_embeddings": 600}
    handler = load(architecture, sizes=sizes, words=words, settings=ONNX, eos_token_id=None)
    texts = [" ".join(TEXTS) * 9, "good", "a " * 257]
    assert passes_of(handler)
    assert answers(handler, texts, 70) == wanted(handler, texts, 70)


@pytest.mark.parametrize("architecture", [LLAMA, T5])
def test_rows_that_lose_their_cache_to_lack_of_memory_go_on(architecture, monkeypatch):
    handler, steps = loaded(architecture), []
    passes = passes_of(handler)
    extend = passes.extend

    def fail_for_a_while(batch, part):
        steps.append(part)
        if len(steps) > 4 and len(batch.rows) > 2:
            raise MemoryError
        return extend(batch, part)

    monkeypatch.setattr(passes, "extend", fail_for_a_while)
    assert answers(handler) == wanted(handler)


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("architecture", [LLAMA, T5])
def test_a_row_of_nan_or_huge_numbers_changes_no_other_row(architecture, precision):
    sizes = {"initializer_range": 0.1, "initializer_factor": 1.0}
    handler = loaded(architecture, sizes=sizes, settings=ONNX | {"precision": precision})
    passes = passes_of(handler)
    embeddings = handler.model.get_input_embeddings().weight.data
    embeddings[30], embeddings[31] = torch.nan, 1e15

    def last_logits(*prompts):
        rows = [Row([0], each) if architecture == T5 else Row(each, []) for each in prompts]
        batch = passes.new_batch()
        if passes.read(rows, 64) is not None:
            for row in rows:
                row.tokens.append(5)
        for row in rows:
            batch.add(row)
        batch.prepare_step()
        return passes.extend(batch, slice(0, len(rows)))[-1]

    beside = last_logits([30] * 7, [31, 6], [7, 8, 9])
    assert relative_error([beside], [last_logits([7, 8, 9])]) < 1e-5


@pytest.mark.parametrize("architecture", ONNX_SIZES)
def test_int8_takes_steps_and_beams(architecture, caplog):
    sizes = {"initializer_range": 0.1, "initializer_factor": 1.0}
    handler = loaded(architecture, sizes=sizes, settings=ONNX | {"precision": "int8"})
    assert passes_of(handler)
    assert "Falling back" not in caplog.text
    assert answers(handler) == [answers(handler, [text])[0] for text in TEXTS]
    assert handler.predict([handler.preprocess("good")], 3, num_beams=2)


def test_int8_copes_with_a_large_channel_and_a_row_of_zeros():
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(128, 48, bias=False), torch.randn(3, 128)
    layer.weight.data[:, 5], rows[:, 5] = 0, 60
    graph = Graph(is_int8=True)
    session = graph.session(graph.linear(graph.input("rows"), layer))
    [result] = session.run(None, {"rows": torch.cat([rows, rows * 0]).numpy()})
    assert 1e-4 < relative_error([torch.tensor(result[:3])], [layer(rows).detach()]) < 0.11
    assert not result[3:].any()


@pytest.mark.parametrize("architecture", [LLAMA, T5])
def test_beams_do_not_count_as_a_change(architecture):
    handler = loaded(architecture)
    stepper = Steps(handler).stepper
    handler.predict([handler.preprocess("good")], 3, num_beams=2)
    assert stepper.takes({})


def test_int8_that_is_too_far_from_float32_does_not_decode(monkeypatch, caplog):
    monkeypatch.setitem(references.TOLERANCES, "int8", 1e-6)
    handler = loaded(sizes={"initializer_range": 0.1}, settings=ONNX | {"precision": "int8"})
    assert "Falling back to float32" in caplog.text
    assert not passes_of(handler)


def test_weights_may_move_while_a_request_runs():
    steps = Steps(loaded())
    item = steps.start("good", max_new_tokens=8)
    steps.step()
    steps.handler.model.share_memory()
    steps.finish()
    assert [item.tokens] == wanted(steps.handler, ["good"])
    assert not steps.stepper.takes({})


def test_a_copy_of_the_handler_decodes_in_torch():
    handler = loaded()
    assert answers(copy.deepcopy(handler)) == answers(handler)


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["TextGenerator", "OnnxModel"])
def test_a_forked_child_can_free_the_model_and_exit(handler, tmp_path, monkeypatch):
    program = """
        import gc, os, signal, sys
        import surehand
        from surehand.testing import Client

        client = Client(getattr(surehand, sys.argv[2]), sys.argv[1], threads=2)
        assert "onnxruntime" in sys.modules
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        signal.alarm(30)
        del client
        gc.collect()
    """
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    is_plain = handler == "OnnxModel"
    folder = onnx_model(tmp_path) if is_plain else text_model(LLAMA, **ONNX_SIZES[LLAMA])
    subprocess.run([sys.executable, "-c", textwrap.dedent(program), folder, handler], check=True)


@pytest.mark.slow
def test_an_archive_decodes_in_it_on_torchserve(tmp_path):
    folder = text_model(LLAMA, **ONNX_SIZES[LLAMA])
    archive = pack(folder, tmp_path, "--set", "runtime=onnx")
    with zipfile.ZipFile(archive) as files:
        pins = files.read("requirements.txt").decode().split()
    assert {"onnx", "onnxruntime"} <= {each.partition("==")[0] for each in pins}
    with serve(archive, host="torchserve") as server:
        assert server.predict(TEXTS) == Client(TextGenerator, folder, runtime="eager").predict(
            TEXTS
        )
        assert "Decoding in ONNX Runtime" in server.log
