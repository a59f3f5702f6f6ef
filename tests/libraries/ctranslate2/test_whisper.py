import subprocess

import pytest
from huggingface_hub import snapshot_download

from surehand import AnyPipeline
from surehand.testing import Client


def load(**settings):
    files = ["*.json", "*.txt", "*.safetensors"]
    folder = snapshot_download("openai/whisper-tiny", allow_patterns=files)
    return Client(Unwarmed, folder, **settings)


class Unwarmed(AnyPipeline):
    examples = ()


@pytest.fixture(scope="module")
def speech():
    words = "We are going to the garden."
    command = ["espeak-ng", "--stdout", "-v", "en-us", "-s", "140", words]
    return subprocess.run(command, capture_output=True, check=True).stdout


def test_float32_gives_the_pipeline_s_text_and_timestamps_run_in_torch(speech):
    plain, converted = load(), load(runtime="ctranslate2")
    passes = []
    converted.handler.model.model.proj_out.register_forward_hook(lambda *_: passes.append(1))
    for asked in ({}, {"language": "English", "task": "transcribe"}):
        assert converted.predict([speech], **asked) == plain.predict([speech], **asked)
    assert not passes
    assert converted.predict([speech], return_timestamps=True)[0]["chunks"]
    assert passes


def test_int8_hears_the_words(speech, caplog):
    client = load(runtime="ctranslate2", precision="int8")
    assert "Falling back" not in caplog.text
    for asked in ({}, {"return_timestamps": True}):
        assert "going to" in client.predict([speech], **asked)[0]["text"]
