"""`SimpleGenerator`, compared with SimpleTransformers' own answers on transformers 4."""

import pytest

from support.simple_models import (
    BAD_TEXTS,
    assert_refused,
    change_saved_args,
    handler_in,
    pretrained,
    sentences,
    trained,
)
from surehand import SimpleGenerator
from surehand.testing import Client

PROMPTS = [*sentences(1, 4, 15), "https://example.com/a.txt"]


@pytest.fixture(scope="module")
def model():
    wrapper, folder = trained("LanguageGenerationModel", "gpt2", pretrained("gpt2", "ForCausalLM"))
    change_saved_args(folder, tokenizer_name="/no/such/folder")
    return wrapper, folder


@pytest.fixture(scope="module")
def client(model):
    return Client(SimpleGenerator, model[1])


def test_greedy_text_is_the_library_s(model, client):
    args = {"do_sample": False, "max_length": 7, "repetition_penalty": 1.3}
    expected = [[{"generated_text": model[0].generate(prompt, args)[0]}] for prompt in PROMPTS]
    parameters = {"do_sample": False, "max_new_tokens": 7, "repetition_penalty": 1.3}
    assert client.predict(PROMPTS, **parameters) == expected
    assert client.predict(PROMPTS, **{**parameters, "do_sample": True}, temperature=0) == expected


def test_it_samples_by_default_and_keeps_nothing_of_a_request(client):
    before = vars(client.handler.model.args).copy()
    (answers,) = client.predict(PROMPTS[:1], num_return_sequences=8, temperature=5)
    assert len(answers) == 8
    assert len({each["generated_text"] for each in answers}) > 1
    assert vars(client.handler.model.args) == before


def test_bad_items_and_parameters_are_refused(client):
    for item, reason in BAD_TEXTS:
        assert_refused(client, item, reason)
    assert_refused(client, "rain " * 120, "the model holds 128")
    assert_refused(client, "rain " * 1_000_000, "tokens")
    assert_refused(client, "rain", "temperature", temperature=-1)
    assert_refused(client, "rain", "no use for num_beams", num_beams=2)
    assert_refused(client, "rain", "with do_sample", do_sample=False, num_return_sequences=2)


def test_the_file_is_greedy(model, client):
    completer = Client(handler_in("simple_generator.py"), model[1])
    assert completer.predict(PROMPTS) == client.predict(PROMPTS, do_sample=False, max_new_tokens=30)
