from functools import partial
from pathlib import Path

import pytest
import transformers

from support.huggingface_models import (
    POSITIONS,
    TEXTS,
    edit_json,
    example_handler,
    pipeline,
    record_passes,
    refusal,
    text_model,
)
from surehand import TextGenerator, TextToText
from surehand.testing import Client, SetupError

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length")

CHAT = [{"role": "user", "content": "who sang?"}]
# Ordinary words as end tokens, so that the rows of a chunk end at different steps.
ENDS = {"eos_token_id": [3, *range(5, 12)]}
DECODING = [
    {},
    {"repetition_penalty": 5.0},
    {"num_beams": 3},
    {"num_beams": 3, "num_return_sequences": 2},
]


class WithoutSteps(TextGenerator):
    def predict(self, prompts, max_new_tokens: int, repetition_penalty: float = 1.0):
        return super().predict(prompts, max_new_tokens, repetition_penalty=repetition_penalty)


def saved_with(architecture, **generation):
    folder = Path(text_model(architecture))
    edit_json(folder / "generation_config.json", _from_model_config=False, **generation)
    return folder


@pytest.fixture(scope="module")
def folder():
    return saved_with("LlamaForCausalLM", **ENDS)


@pytest.fixture(scope="module")
def client(folder):
    return Client(TextGenerator, folder)


def continued_alone(folder, prompts, max_new_tokens=8, **parameters):
    generate = pipeline("text-generation", folder)
    return [
        generate(prompt, do_sample=False, max_new_tokens=max_new_tokens, **parameters)
        for prompt in prompts
    ]


def rewritten_alone(folder, texts, **parameters):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    answers = []
    for text in texts:
        rows = model.generate(**words(text, truncation=True, return_tensors="pt"), **parameters)
        found = [{"generated_text": words.decode(row, skip_special_tokens=True)} for row in rows]
        answers.append(found if len(found) > 1 else found[0])
    return answers


@pytest.mark.parametrize("parameters", [*DECODING, {"return_full_text": False}])
def test_a_prompt_or_chat_is_continued_as_it_would_be_alone(client, folder, parameters):
    prompts = [*TEXTS, CHAT, [*CHAT, {"role": "assistant", "content": "it was"}]]
    expected = continued_alone(folder, prompts, **parameters)
    assert client.predict(prompts, max_new_tokens=8, **parameters) == expected


@pytest.mark.parametrize(
    ("architecture", "saved", "shares_a_pass"),
    [
        ("GPT2LMHeadModel", {"pad_token_id": None, **ENDS}, True),
        ("GPT2LMHeadModel", {"pad_token_id": 13, "eos_token_id": [*range(30, 60)]}, True),
        ("GPT2LMHeadModel", {"do_sample": True, "temperature": 9.0}, True),
        ("GPT2LMHeadModel", {"min_length": 12, "eos_token_id": [*range(5, 60)]}, False),
        ("BartForCausalLM", {}, False),
    ],
)
def test_prompts_share_a_pass_unless_padding_would_show(architecture, saved, shares_a_pass):
    folder = saved_with(architecture, **saved)
    client = Client(WithoutSteps, folder)
    for each in (client, Client(TextGenerator, folder)):
        assert each.predict(TEXTS, max_new_tokens=8) == continued_alone(folder, TEXTS)
    passes = record_passes(client.handler.model)
    client.predict(TEXTS, max_new_tokens=8)
    assert max(passes) == (len(TEXTS) if shares_a_pass else 1)


def test_a_repetition_penalty_does_not_count_padding():
    folder = saved_with("GPT2LMHeadModel", eos_token_id=None)
    generate = pipeline("text-generation", folder)
    first = generate("good", do_sample=False, max_new_tokens=1, return_tensors=True)
    edit_json(folder / "config.json", pad_token_id=first[0]["generated_token_ids"][-1])
    prompts, penalty = ["good", TEXTS[-1]], {"repetition_penalty": 50.0}
    answers = Client(WithoutSteps, folder).predict(prompts, max_new_tokens=8, **penalty)
    assert answers == continued_alone(folder, prompts, **penalty)


@pytest.mark.parametrize(
    ("ends", "parameters"),
    [({"eos_token_id": None}, {}), ({"pad_token_id": 13}, {}), ({}, DECODING[-1])],
)
def test_saved_stop_strings_end_each_row_as_they_would_alone(ends, parameters):
    folder = saved_with("GPT2LMHeadModel", stop_strings=list("aeiou"), **ends)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    expected = continued_alone(folder, TEXTS, tokenizer=words, **parameters)
    assert expected != continued_alone(folder, TEXTS, stop_strings=None, **parameters)
    assert Client(TextGenerator, folder).predict(TEXTS, max_new_tokens=8, **parameters) == expected


def test_stop_strings_may_end_beams_at_different_lengths_with_no_end_token():
    folder = saved_with("GPT2LMHeadModel", stop_strings=list("aeiou"), eos_token_id=None)
    answers = Client(TextGenerator, folder).predict(TEXTS, max_new_tokens=8, **DECODING[-1])
    words = transformers.AutoTokenizer.from_pretrained(folder)
    best = continued_alone(folder, TEXTS, tokenizer=words, num_beams=3)
    assert [answer[:1] for answer in answers] == best


def test_saved_stop_strings_end_a_rewritten_text():
    folder = saved_with("BartForConditionalGeneration", stop_strings=["f", "w"], max_length=9)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    stop = transformers.StoppingCriteriaList([transformers.StopStringCriteria(words, ["f", "w"])])
    expected = rewritten_alone(folder, TEXTS, stop_strings=None, stopping_criteria=stop)
    assert expected != rewritten_alone(folder, TEXTS, stop_strings=None)
    assert Client(TextToText, folder).predict(TEXTS) == expected


def test_saved_token_healing_is_refused_by_name():
    with pytest.raises(SetupError, match="sets token_healing"):
        Client(TextGenerator, saved_with("GPT2LMHeadModel", token_healing=True))


def test_generation_stops_where_the_model_has_no_more_positions():
    folder = saved_with("GPT2LMHeadModel", eos_token_id=None)
    nearly_full = "a " * (POSITIONS - 2)
    expected = continued_alone(folder, [nearly_full], 2) + continued_alone(folder, ["good"])
    assert (
        Client(TextGenerator, folder).predict([nearly_full, "good"], max_new_tokens=8) == expected
    )


def test_sampling_follows_its_parameters(client, folder):
    def sampled(**parameters):
        asked = {"do_sample": True, "num_return_sequences": 8, "temperature": 50.0}
        answers = client.predict(["good"], max_new_tokens=8, **asked, **parameters)[0]
        return {each["generated_text"] for each in answers}

    greedy = {continued_alone(folder, ["good"])[0][0]["generated_text"]}
    assert len(sampled()) > 1
    assert sampled(top_k=1) == sampled(top_p=0.0) == greedy


@pytest.mark.parametrize("parameters", [{}, {"num_return_sequences": 2}])
def test_a_seed_repeats_a_sample_beside_any_other(client, parameters):
    sample = partial(
        client.predict, do_sample=True, temperature=9.0, max_new_tokens=8, **parameters
    )
    assert sample(TEXTS, seed=1)[3] == sample(TEXTS[3:4], seed=1)[0] != sample(TEXTS, seed=2)[3]


@pytest.mark.parametrize("parameters", [{}, {"num_beams": 2}])
def test_a_stop_string_cuts_only_the_new_text(parameters):
    client = Client(TextGenerator, saved_with("LlamaForCausalLM", eos_token_id=None))
    ask = partial(client.predict, max_new_tokens=8, **parameters)
    for prompt in (TEXTS[1], CHAT):
        stop = "".join(client.stream(prompt, max_new_tokens=8, **parameters))[5:7]
        new = ask([prompt], stop=stop, return_full_text=False)[0][0]["generated_text"]
        assert stop not in new
        assert "".join(client.stream(prompt, max_new_tokens=8, stop=stop, **parameters)) == new
        full = [*CHAT, {"role": "assistant", "content": new}] if prompt is CHAT else prompt + new
        assert ask([prompt], stop=stop) == [[{"generated_text": full}]]


def test_a_subclass_s_own_stop_and_seed_keep_their_meaning(folder):
    class Own(TextGenerator):
        def postprocess(self, result, stop: int = 0, seed: str = ""):
            return [len(result.sequences[0]) + stop, seed]

    own = Client(Own, folder).predict(["good"], max_new_tokens=1, stop=5, seed="a")
    assert own == [[7, "a"]]


def test_the_limit_bounds_the_default_and_what_is_asked():
    folder = saved_with("GPT2LMHeadModel", eos_token_id=None)
    client = Client(TextGenerator, folder, options={"max_new_tokens_limit": 3})
    assert client.predict(["good"]) == continued_alone(folder, ["good"], 3)
    too_many = refusal(client, "good", max_new_tokens=4)
    assert all(each in too_many for each in ("from 1 to 3", "max_tokens", "max_new_tokens_limit"))
    assert "no chat template" in refusal(client, CHAT)


@pytest.mark.parametrize(
    ("item", "parameters", "message"),
    [
        ("", {}, "empty"),
        (1, {}, "expected text"),
        ("\ud800", {}, "surrogate"),
        ("a " * POSITIONS, {}, "more than 47 tokens"),
        pytest.param("a" * 100_000, {}, "more than 47 tokens", id="many characters"),
        ([], {}, "no messages"),
        ([{"role": "user", "content": "\ud800"}], {}, "surrogate"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, 'one of "text"'),
        ([{"role": "system", "content": "a"}], {}, "no system role"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"max_new_tokens": 10**9}, "max_new_tokens"),
        ("a", {"num_beams": 9}, "num_beams"),
        ("a", {"num_return_sequences": 2}, "as many beams"),
        ("a", {"do_sample": True, "num_return_sequences": 9}, "num_return_sequences"),
        ("a", {"do_sample": True, "temperature": 101}, "temperature"),
        ("a", {"do_sample": True, "top_p": float("nan")}, "top_p"),
        ("a", {"temperature": -5}, "temperature"),
        ("a", {"stop": ["a"] * 17}, "at most 16"),
        ("a", {"stop": "a" * 257, "num_beams": 2}, "256 characters"),
        ("a", {"seed": 2**64}, "seed"),
        ("a", {"top_p": 7}, "top_p"),
        ("a", {"top_k": -1}, "top_k"),
        ("a", {"repetition_penalty": -1}, "repetition_penalty"),
        ("a", {"custom_generate": "a/b"}, "unknown parameter"),
    ],
)
def test_bad_requests_are_refused(client, item, parameters, message):
    assert message in refusal(client, item, **parameters)


@pytest.mark.parametrize("architecture", ["T5", "Bart"])
def test_a_text_is_rewritten_as_it_would_be_alone(architecture):
    folder = saved_with(f"{architecture}ForConditionalGeneration", max_length=9, **ENDS)
    client = Client(TextToText, folder)
    texts = [*TEXTS, "", "good film " * 500]
    for parameters in DECODING:
        assert client.predict(texts, **parameters) == rewritten_alone(folder, texts, **parameters)
    assert "surrogate" in refusal(client, "\ud800")


def test_a_decoder_is_not_run_past_its_positions():
    folder = saved_with("BartForConditionalGeneration", suppress_tokens=[3], num_beams=2)
    expected = rewritten_alone(folder, ["good"], max_new_tokens=POSITIONS - 1)
    assert Client(TextToText, folder).predict(["good"], max_new_tokens=500) == expected


def test_a_prefix_comes_from_the_option_or_the_example_handler():
    folder = saved_with("BartForConditionalGeneration", max_new_tokens=6)
    prefix = "translate English to French: "
    expected = rewritten_alone(folder, [prefix + text for text in TEXTS])
    assert expected != rewritten_alone(folder, TEXTS)
    assert Client(TextToText, folder, options={"prefix": prefix}).predict(TEXTS) == expected
    assert Client(example_handler("text_to_text"), folder).predict(TEXTS, into="French") == expected


def test_the_example_generator_answers_with_new_text_up_to_a_stop():
    folder = saved_with("GPT2LMHeadModel", max_new_tokens=8)
    text = continued_alone(folder, ["good"], return_full_text=False)[0][0]["generated_text"]
    client = Client(example_handler("text_generator"), folder)
    assert client.predict(["good"]) == [text]
    assert client.predict(["good"], stop=text[3:]) == [text[:3]]
