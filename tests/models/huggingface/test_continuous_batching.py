import sys
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.huggingface_models import TEXTS, record_passes, text_model
from support.stepping import ONNX_SIZES, SIZES, Steps, alone, load
from surehand import TextGenerator, TextToText
from surehand.core.engine.stepper import stepper_of, usage_of
from surehand.core.pieces import Usage
from surehand.models.huggingface.decoding import backends, passes
from surehand.models.huggingface.decoding.detokenizer import Detokenizer
from surehand.models.huggingface.generator_speed import onnx_copy_of
from surehand.testing import Client

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length")

LLAMA, T5 = "LlamaForCausalLM", "T5ForConditionalGeneration"
SAMPLED = {"do_sample": True, "temperature": 3.0, "top_p": 0.9, "top_k": 20}
PARAMETERS = [
    {"max_new_tokens": 1},
    {"max_new_tokens": 14},
    {"max_new_tokens": 7, "repetition_penalty": 3.0},
    {"max_new_tokens": 10, "seed": 5, **SAMPLED},
]


@cache
def shared(architecture, runtime="eager"):
    sizes = ONNX_SIZES[architecture] if runtime == "onnx" else {}
    handler = load(architecture, sizes=sizes, settings={"runtime": runtime}, eos_token_id=[3, 7])
    assert bool(onnx_copy_of(handler, handler.model)) == (runtime == "onnx")
    return Steps(handler)


@pytest.fixture
def steps():
    return Steps(load(LLAMA, eos_token_id=None))


@cache
def expected(steps, text, choice):
    parameters = PARAMETERS[choice]
    if "seed" in parameters:
        return steps.run(text, **parameters).tokens
    return alone(steps.handler, text, **parameters)


STARTS = st.tuples(st.sampled_from(TEXTS), st.integers(0, len(PARAMETERS) - 1))
TURNS = st.tuples(st.lists(STARTS, max_size=3), st.sets(st.integers(0, 7)), st.integers(0, 15))


@pytest.mark.parametrize(
    "model",
    [*((each, "eager") for each in SIZES), *((each, "onnx") for each in ONNX_SIZES)],
    ids="-".join,
)
@settings(max_examples=8, deadline=None, derandomize=True, database=None, phases=["generate"])
@given(turns=st.lists(TURNS, min_size=6, max_size=12), chunk=st.sampled_from([4, 256]))
def test_an_answer_is_the_same_whoever_joins_pauses_or_leaves(model, turns, chunk):
    steps, asked = shared(*model), {}
    decoder = steps.stepper.decoder
    decoder.chunk, decoder._free_padding = chunk, chunk
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passes.Passes, "spare_columns", 3)
        for starts, paused, leaving in turns:
            for text, choice in starts:
                asked[steps.start(text, **PARAMETERS[choice])] = text, choice
            if leaving < len(steps.running):
                del asked[steps.running[leaving]]
                steps.leave(steps.running[leaving])
            if active := [e for index, e in enumerate(steps.running) if index not in paused]:
                steps.step(active)
        steps.finish()
    for item, (text, choice) in asked.items():
        assert item.tokens == expected(steps, text, choice)
        new = {"return_full_text": False} if "LM" in model[0] else {}
        answer = steps.handler.postprocess(item.end.answer, **new)
        assert "".join(item.pieces) == (answer[0] if new else answer)["generated_text"]
        assert item.end.usage == usage_of(steps.handler, None, item.end.answer)
    assert not any([decoder._rows, decoder._samplers, decoder._batches, decoder._unread])


@pytest.mark.parametrize(
    ("architecture", "saved"),
    [
        (LLAMA, {"no_repeat_ngram_size": 1, "min_new_tokens": 6, "eos_token_id": [*range(5, 50)]}),
        (LLAMA, {"stop_strings": list("aeiou")}),
        (T5, {"encoder_repetition_penalty": 9.0, "forced_bos_token_id": 9}),
    ],
)
def test_the_saved_generation_config_is_honoured(architecture, saved):
    steps = Steps(load(architecture, **saved))
    items = [steps.start(text, max_new_tokens=9) for text in TEXTS]
    steps.finish()
    wanted = [alone(steps.handler, text, max_new_tokens=9) for text in TEXTS]
    assert [item.tokens for item in items] == wanted
    assert wanted != [alone(shared(architecture).handler, t, max_new_tokens=9) for t in TEXTS]


def test_requests_with_different_parameters_share_each_pass(steps):
    rows = record_passes(steps.handler.model)
    for parameters in PARAMETERS[1:]:
        steps.start("good", **parameters)
    steps.finish()
    assert rows == [3] * 7 + [2] * 3 + [1] * 4


def test_a_long_prompt_takes_turns_with_answers_and_with_a_short_prompt(steps):
    steps.stepper.decoder.chunk = 4
    running = steps.start("good", max_new_tokens=30)
    steps.step()
    long, short = steps.start("a " * 40), steps.start("bad", max_new_tokens=1)
    for _ in range(8):
        steps.step()
    assert len(running.state.sequence.tokens) == 5
    assert short.end
    assert not long.state.sequence.tokens


@pytest.mark.parametrize("limited_by", ["memory", "setting"])
def test_requests_beyond_the_budget_wait_for_their_turn(limited_by, monkeypatch):
    folder = text_model(LLAMA, eos_token_id=None)
    chosen = {"max_batch_cost": 12} if limited_by == "setting" else {}
    if not chosen:  # A token's keys and values take 128 bytes.
        monkeypatch.setattr(backends, "_spare_memory", lambda *_: 12 * 128 * 6)
    client = Client(TextGenerator, folder, **chosen)
    rows = record_passes(client.handler.model)
    assert len(client.predict(["good"] * 6, max_new_tokens=5)) == 6
    assert set(rows) == {2}


def failing(steps, when, error):
    def check(module, arguments, inputs):
        if when(inputs["input_ids"]):
            raise error

    return steps.handler.model.register_forward_pre_hook(check, with_kwargs=True)


def test_a_row_that_fails_the_pass_fails_alone(steps):
    wanted = [alone(steps.handler, text, max_new_tokens=6) for text in TEXTS]
    others = {token for row in wanted[1:] for token in row}
    fatal = next(token for token in wanted[0][1:-1] if token not in others)
    failing(steps, lambda ids: fatal in ids, ValueError("bad token"))
    items = [steps.start(text, max_new_tokens=6) for text in TEXTS]
    steps.finish()
    assert str(items[0].end) == "bad token"
    assert [item.tokens for item in items[1:]] == wanted[1:]


@pytest.mark.parametrize("rows_that_fit", [1, 2])
def test_rows_wait_for_memory_instead_of_failing(steps, rows_that_fit):
    wanted = [alone(steps.handler, text, max_new_tokens=6) for text in TEXTS]
    batches = partial(getattr, steps.stepper.decoder, "_batches")
    failing(steps, lambda _: sum(len(e.rows) for e in batches()) > rows_that_fit, MemoryError())
    items = [steps.start(text, max_new_tokens=6) for text in TEXTS]
    steps.finish()
    assert [item.tokens for item in items] == wanted


def test_a_row_that_does_not_fit_even_alone_fails(steps):
    failing(steps, lambda ids: ids.shape[1] > 30, MemoryError())
    large, small = steps.start("a " * 40), steps.start("good", max_new_tokens=4)
    steps.finish()
    assert isinstance(large.end, MemoryError)
    assert small.tokens == alone(steps.handler, "good", max_new_tokens=4)


@pytest.mark.parametrize(
    ("architecture", "sizes", "saved"),
    [
        (
            "Lfm2ForCausalLM",
            {"num_hidden_layers": 2, "num_key_value_heads": 2, "full_attn_idxs": [1]},
            {},
        ),
        ("BartForCausalLM", {}, {}),
        (LLAMA, {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, {}),
        (LLAMA, {}, {"num_beams": 2}),
        (LLAMA, {}, {"guidance_scale": 2.0}),
    ],
)
def test_what_steps_cannot_reproduce_is_left_to_generate(architecture, sizes, saved):
    assert not stepper_of(load(architecture, sizes=sizes, **saved)).takes({})


def test_a_network_that_ignores_the_mask_is_found_out_at_load():
    class Unmasked(TextGenerator):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            model.register_forward_pre_hook(
                lambda _, args, inputs: (args, {**inputs, "attention_mask": None}), with_kwargs=True
            )
            return model

    assert not stepper_of(load(LLAMA, Unmasked)).takes({})


def test_changes_to_the_model_after_load_are_not_bypassed(steps):
    model, before = steps.handler.model, steps.run("good", max_new_tokens=4).tokens
    model.generation_config.suppress_tokens = before[1:]
    assert before != steps.run("good", max_new_tokens=4).tokens
    model.generate = partial(model.generate, min_new_tokens=3)
    assert not steps.stepper.takes({})


def test_a_subclass_keeps_its_own_hooks():
    class OwnPredict(TextGenerator):
        def predict(self, prompts):
            return super().predict(prompts, max_new_tokens=1)

    class OwnText(TextGenerator):
        def postprocess(self, result):
            return "text"

    assert stepper_of(load(LLAMA, OwnPredict)) is None
    assert not stepper_of(load(LLAMA, OwnText)).sends_pieces


@pytest.mark.parametrize("architecture", [LLAMA, T5])
@pytest.mark.parametrize("parameters", [{}, {"seed": 1, **SAMPLED}, {**SAMPLED, "temperature": 0}])
def test_steps_and_predict_stop_at_the_same_place(architecture, parameters):
    steps, parameters = shared(architecture), {"max_new_tokens": 12, **parameters}
    handler, whole = steps.handler, "".join(steps.run(TEXTS[1], **parameters).pieces)
    stop = whole[len(whole) // 2 :][:3]
    assert len(stop) == 3
    item = steps.run(TEXTS[1], stop=["never", stop], **parameters)
    (answer,) = handler.predict([handler.preprocess(TEXTS[1])], stop=stop, **parameters)
    assert answer == item.end.answer
    assert "".join(item.pieces) == steps.stepper.piece_of(answer) == whole[: whole.index(stop)]
    prompt = len(answer.prompt.tokens["input_ids"])
    new = len(item.tokens) - (prompt if architecture == LLAMA else 1)
    assert item.end.usage == usage_of(handler, None, answer) == Usage(prompt, new, "stop")
    assert new < 12


@pytest.mark.parametrize(("ends", "reason"), [([3], "length"), ([*range(80)], "stop")])
def test_an_end_token_that_the_limit_forces_is_no_stop(ends, reason):
    steps = Steps(load(T5, forced_eos_token_id=3, eos_token_id=ends))
    handler, item = steps.handler, steps.run(TEXTS[1], max_new_tokens=4)
    assert item.end.usage.finish_reason == reason
    for beams in (1, 2) if reason == "length" else (1,):
        [answer] = handler.predict([handler.preprocess(TEXTS[1])], 4, beams)
        assert usage_of(handler, None, answer) == item.end.usage


class OwnPrompts(TextToText):
    def preprocess(self, text):
        prompt = super().preprocess(text)
        if text in TEXTS[::2]:
            return prompt._replace(tokens=self.tokenizer(text, padding="max_length"))
        return prompt._replace(settings=(("num_beams", 4),)) if text != TEXTS[1] else prompt


def test_a_subclass_s_padding_and_beams_are_honoured():
    steps = Steps(load(T5, OwnPrompts))
    handler, items = steps.handler, [steps.start(text, max_new_tokens=8) for text in TEXTS]
    steps.finish()
    wanted = [handler.predict([handler.preprocess(text)], 8)[0] for text in TEXTS]
    assert [item.tokens for item in items] == [each.sequences[0] for each in wanted]
    assert ["".join(item.pieces) for item in items] == list(map(steps.stepper.piece_of, wanted))
    assert all(item.end.usage.completion_tokens for item in items)


@pytest.mark.parametrize("compiles", ["model", "forward"])
def test_loading_does_not_run_a_network_that_a_subclass_compiled(compiles):
    graphs = []
    compiled = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)

    class Compiled(TextToText):
        examples = ()

        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            if compiles == "model":
                return compiled(model)
            model.forward = compiled(model.forward)
            return model

    assert not stepper_of(load(T5, Compiled)).takes({})
    assert not graphs


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reports private memory")
def test_the_budget_counts_memory_that_is_not_the_weights(steps):
    before = backends._spare_memory(steps.handler.model, 1)
    packed_copy = torch.ones(2**24)
    assert backends._spare_memory(steps.handler.model, 1) < before - packed_copy.nbytes / 2


def test_text_is_decoded_in_steps_only_for_a_stream_or_a_stop_string(monkeypatch):
    client, added, add = Client(TextGenerator, text_model(LLAMA)), [], Detokenizer.add
    monkeypatch.setattr(Detokenizer, "add", lambda *given: added.append(given) or add(*given))
    whole = client.predict(["good"], max_new_tokens=4)
    assert not added
    assert client.predict(["good"], max_new_tokens=4, stop="never") == whole
    assert added
