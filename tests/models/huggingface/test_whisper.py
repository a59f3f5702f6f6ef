"""The real whisper-tiny, whose saved settings list its languages and alignment heads."""

import numpy as np
import pytest
from huggingface_hub import snapshot_download

from support.huggingface_models import close_to, pipeline, refusal
from support.sounds import encoded, tone
from surehand import AnyPipeline
from surehand.testing import Client

pytestmark = pytest.mark.slow

SHORT, LONG = (tone(seconds=seconds).astype(np.float32) for seconds in (1, 31))
SOUND = encoded(SHORT, subtype="FLOAT")
BRIEF = {"max_new_tokens": 6, "num_beams": 1}


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(
        "openai/whisper-tiny", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )


@pytest.fixture(scope="module")
def client(folder):
    return Client(AnyPipeline, folder, options={"parameters": {"generate_kwargs": BRIEF}})


def alone(folder, samples, generation=None, **parameters):
    run = pipeline("automatic-speech-recognition", folder)
    return close_to(run(samples, generate_kwargs={**BRIEF, **(generation or {})}, **parameters))


def test_a_request_names_its_language_and_the_next_does_not_inherit_it(client, folder):
    usual = alone(folder, SHORT)
    for asked in ({"language": "Russian"}, {"language": "ja", "task": "translate"}):
        assert client.predict([SOUND], **asked) == [alone(folder, SHORT, asked)] != [usual]
    assert client.predict([SOUND]) == [usual]


@pytest.mark.parametrize(
    "asked", [{"return_timestamps": True}, {"return_language": True}, {"return_timestamps": "word"}]
)
def test_a_request_may_ask_for_chunks(client, folder, asked):
    answer = client.predict([SOUND], **asked)[0]
    assert answer["chunks"]
    assert answer == alone(folder, SHORT, **asked)
    assert client.handler.model.model.config._attn_implementation == "sdpa"


def test_a_sound_is_encoded_once_and_beams_give_the_pipelines_text(folder):
    beams, passes = {**BRIEF, "num_beams": 3}, []

    class Unwarmed(AnyPipeline):
        examples = ()

    client = Client(Unwarmed, folder, options={"parameters": {"generate_kwargs": beams}})
    encoder = client.handler.model.model.get_encoder()
    encoder.conv1.register_forward_hook(lambda *_: passes.append(1))
    assert client.predict([SOUND]) == [alone(folder, SHORT, beams)]
    assert len(passes) == 1


def test_a_long_sound_has_chunks_unless_they_are_declined(client, folder):
    sound, expected = encoded(LONG, subtype="FLOAT"), alone(folder, LONG, return_timestamps=True)
    assert client.predict([sound]) == [expected]
    assert client.predict([sound], return_timestamps=False) == [{"text": expected["text"]}]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"language": "frensh"}, 'Did you mean "french"?'),
        ({"task": "summarise"}, '"transcribe", "translate"'),
        ({"return_timestamps": "char"}, 'true or "word"'),
        ({"top_k": 1}, "The choices are: language, return_language, return_timestamps, task."),
    ],
)
def test_bad_parameters_are_refused(client, parameters, message):
    assert message in refusal(client, SOUND, **parameters)
