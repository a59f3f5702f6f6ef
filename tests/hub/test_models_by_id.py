"""Well-known models, served by their Hugging Face ids, agree with their libraries on real input.

`make test-hub` runs these. They need sentence-transformers, espeak-ng and 4 GB of downloads.
"""

import io
import re
import subprocess
from functools import cache
from importlib.resources import files

import pytest
import soundfile
import soxr
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.huggingface_models import close_to, opened
from support.items import b64
from support.servers import serve

NEWS = [
    "Ada Lovelace met Charles Babbage in London.",
    "Shares in Siemens fell sharply on Tuesday, after the company cut its forecast for the year.",
]
QUERY = "How many people live in Berlin?"
PASSAGES = ["Berlin has about 3.7 million inhabitants.", "The museum is closed on Mondays."]
SPOKEN = "The weather is very good today, and we are going to the park."


def answers_of(model_id, handler, items, *flags, **parameters):
    with serve(model_id, "--set", "device=cpu", *flags) as server:
        assert re.search(rf"\({handler}\b", server.log)
        return server.predict(items, **parameters)


def pipeline(task, model_id):
    return transformers.pipeline(task, model_id, device="cpu")


@cache
def speech():
    """A 16 kHz WAV file, so that the library needs no resampler and hears the same samples."""
    command = ["espeak-ng", "--stdout", "-v", "en-us", "-s", "140", SPOKEN]
    spoken = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(spoken))
    soundfile.write(
        file := io.BytesIO(), soxr.resample(samples, rate, 16_000), 16_000, format="WAV"
    )
    return file.getvalue()


def test_named_entities():
    model_id, how = "dslim/bert-base-NER", {"aggregation_strategy": "first"}
    answers = answers_of(model_id, "TokenClassifier", NEWS, **how)
    tag = pipeline("token-classification", model_id)
    assert answers == close_to([tag(text, **how) for text in NEWS])
    assert [each["word"] for each in answers[0]] == ["Ada Lovelace", "Charles Babbage", "London"]


def test_entailment():
    model_id = "facebook/bart-large-mnli"
    claims = ["Ada has been to London.", "Ada never met anyone."]
    pairs = [{"text": NEWS[0], "text_pair": claim} for claim in claims]
    answers = answers_of(model_id, "TextClassifier", pairs)
    classify = pipeline("text-classification", model_id)
    assert answers == close_to([classify([pair])[0] for pair in pairs])
    assert [each["label"] for each in answers] == ["entailment", "contradiction"]


def test_zero_shot_classification():
    model_id, task = "facebook/bart-large-mnli", "zero-shot-classification"
    labels = {"candidate_labels": ["sport", "business", "cooking"]}
    answers = answers_of(model_id, "AnyPipeline", NEWS[1:], f"--set=handler.task={task}", **labels)
    assert answers == close_to([pipeline(task, model_id)(NEWS[1], **labels)])
    assert answers[0]["labels"][0] == "business"


def test_text_to_text():
    model_id = "google/flan-t5-small"
    prompts = ["Translate to German: How old are you?", f"Who did Ada meet? {NEWS[0]}"]
    answers = answers_of(model_id, "TextToText", prompts, max_new_tokens=20)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_id)
    words = transformers.AutoTokenizer.from_pretrained(model_id)
    for prompt, answer in zip(prompts, answers, strict=True):
        (row,) = model.generate(**words(prompt, return_tensors="pt"), max_new_tokens=20)
        assert answer == {"generated_text": words.decode(row, skip_special_tokens=True)}
    assert "Babbage" in answers[1]["generated_text"]


@pytest.mark.parametrize(
    "model_id", ["sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"]
)
def test_embeddings(model_id):
    texts = [QUERY, *PASSAGES, " ".join(NEWS * 30)]
    answers = answers_of(model_id, "Embedder", texts)
    model = SentenceTransformer(model_id, device="cpu")
    assert answers == close_to([model.encode(text) for text in texts])
    assert model.similarity(answers[0], answers[1:]).argmax() == 0


def test_reranking():
    model_id, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [[QUERY, text] for text in PASSAGES]
    answers = answers_of(model_id, "Reranker", pairs)
    model = CrossEncoder(model_id, device="cpu")
    assert answers == close_to([model.predict([pair])[0] for pair in pairs])
    assert answers[0] > 0 > answers[1]


def test_photographs():
    model_id, folder = "microsoft/resnet-50", files("sklearn.datasets.images")
    photographs = [(folder / name).read_bytes() for name in ("flower.jpg", "china.jpg")]
    answers = answers_of(model_id, "ImageClassifier", list(map(b64, photographs)))
    classify = pipeline("image-classification", model_id)
    assert answers == close_to([classify(opened(each)) for each in photographs])
    assert "daisy" in [each["label"] for each in answers[0]]


@pytest.mark.parametrize("model_id", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_speech(model_id):
    (answer,) = answers_of(model_id, "AnyPipeline", [b64(speech())])
    samples, _ = soundfile.read(io.BytesIO(speech()), dtype="float32")
    assert answer == pipeline("automatic-speech-recognition", model_id)(samples)
    assert "going to" in answer["text"].lower()
