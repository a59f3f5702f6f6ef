"""OpenAI's client gets what the speech pipeline gives, in each format."""

import subprocess

import openai
import pytest
import soundfile


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "speech.wav"
    subprocess.run(["espeak-ng", "-s", "130", "-w", path, "Hello, how are you today?"], check=True)
    return path


@pytest.fixture(scope="module")
def transcribe(client, speech):
    def transcribe(**asked):
        return client.audio.transcriptions.create(**{"model": "whisper-1", "file": speech} | asked)

    return transcribe


@pytest.fixture(scope="module")
def predict(server, speech):
    """The pipeline's own answer, as tests/models/huggingface/test_whisper.py shows."""

    def predict(**parameters):
        files = {"data": speech.read_bytes()}
        return server.post("/predictions/whisper", files=files, data=parameters).json()

    return predict


def test_plain_formats(transcribe, predict, speech):
    text = predict(language="en")["text"].strip()
    assert "how are you" in text.lower()
    reply = transcribe(language="en", temperature=0)
    assert reply.text == text
    assert reply.usage.seconds == pytest.approx(soundfile.info(speech).duration, abs=1e-3)
    assert transcribe(language="en", response_format="text") == text + "\n"
    delta, done = transcribe(language="en", stream=True)
    assert (delta.delta, done.type, done.text) == (text, "transcript.text.done", text)


def test_segments_and_subtitles(transcribe, predict):
    (chunk,) = predict(return_timestamps="true")["chunks"]
    reply = transcribe(response_format="verbose_json")
    (segment,) = reply.segments
    assert {"timestamp": [segment.start, segment.end], "text": segment.text} == chunk
    assert (reply.language, reply.duration) == ("english", reply.usage.seconds)
    times = " --> ".join(f"00:00:{each:06.3f}".replace(".", ",") for each in chunk["timestamp"])
    assert transcribe(response_format="srt") == f"1\n{times}\n{chunk['text'].strip()}\n\n"


def test_words(transcribe, predict):
    chunks = predict(language="en", return_timestamps="word")["chunks"]
    asked = {"response_format": "verbose_json", "timestamp_granularities": ["word"]}
    words = transcribe(language="en", **asked).words
    assert len(words) > 3
    assert [(each.word, each.start, each.end) for each in words] == [
        (each["text"].strip(), *each["timestamp"]) for each in chunks
    ]


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        ({"language": "frensh"}, 'Did you mean "french"?'),
        ({"prompt": "Ada"}, '"prompt"'),
        ({"timestamp_granularities": ["word", "segment"]}, "not both"),
        ({"file": ("speech.m4a", b"not a sound")}, "WAV, FLAC"),
    ],
)
def test_a_refusal_names_its_cause(transcribe, asked, complaint):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(**asked)
    assert complaint in caught.value.body["message"]
