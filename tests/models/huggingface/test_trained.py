"""Small trained models from Hugging Face, in-process and on both real servers."""

import numpy as np
import pytest
import transformers

import surehand
from support.huggingface_models import close_to, opened, picture, pipeline, record_passes, wav
from support.servers import HOSTS, serve
from surehand.models.catalog import choose
from surehand.repository.hub import download
from surehand.testing import Client

pytestmark = pytest.mark.slow

TEXTS = [
    "Wolfgang lives in Berlin.",
    "Ada Lovelace met Charles Babbage at the Royal Society in London, and she was delighted.",
    "What a dull film",
]


def recognised(model_id, **options):
    folder = download(model_id)
    handler = getattr(surehand, choose(folder, model_id).class_name)
    return Client(handler, folder, options=options), folder


@pytest.mark.parametrize(
    ("model_id", "task", "parameters"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification", {}),
        ("dslim/bert-base-NER", "token-classification", {"aggregation_strategy": "first"}),
        ("distilbert/distilgpt2", "text-generation", {"max_new_tokens": 12, "do_sample": False}),
    ],
)
def test_texts_share_a_pass_and_get_the_pipelines_answers(model_id, task, parameters):
    client, folder = recognised(model_id)
    expected = transformers.pipeline(task, str(folder), device="cpu")(TEXTS, **parameters)
    assert client.predict(TEXTS, **parameters) == close_to(expected)
    passes = record_passes(client.handler.model)
    client.predict(TEXTS, **parameters)
    assert max(passes) == len(TEXTS)  # A generator's row leaves the batch with its last token.


def test_an_answer_is_found_at_the_end_of_a_long_context():
    client, _ = recognised("distilbert/distilbert-base-cased-distilled-squad")
    contexts = [TEXTS[0], "The weather was mild all week. " * 150 + TEXTS[0]]
    items = [{"question": "Where does Wolfgang live?", "context": each} for each in contexts]
    answers = client.predict(items)
    assert [(each["answer"], each["end"]) for each in answers] == [
        ("Berlin", len(context) - 1) for context in contexts
    ]


@pytest.mark.skipif(
    not hasattr(transformers, "QuestionAnsweringPipeline"), reason="needs transformers 4"
)
def test_an_answer_in_a_long_context_is_the_pipelines():
    client, folder = recognised("distilbert/distilbert-base-cased-distilled-squad")
    contexts = [TEXTS[0], "The weather was mild all week. " * 150 + TEXTS[0]]
    items = [{"question": "Where does Wolfgang live?", "context": each} for each in contexts]
    assert client.predict(items) == close_to(pipeline("question-answering", folder)(items))


def test_t5_translates():
    client, _ = recognised("google-t5/t5-small")
    texts = [f"translate English to German: {text}" for text in ["The house is small.", *TEXTS]]
    answers = client.predict(texts)
    assert answers[0] == {"generated_text": "Das Haus ist klein."}
    assert answers == [client.predict([text])[0] for text in texts]


def test_whisper_reads_past_its_first_window():
    brief = {"max_new_tokens": 6, "num_beams": 1}
    client, folder = recognised("openai/whisper-tiny", parameters=brief)
    short, long = client.predict([wav(bytes(2 * 16_000 * seconds)) for seconds in (2, 31)])
    transcribe = pipeline("automatic-speech-recognition", folder)
    assert short == transcribe(np.zeros(32_000, np.float32), **brief)
    assert long["chunks"]


@pytest.mark.parametrize("host", HOSTS)
def test_an_image_classifiers_folder_serves_an_upload(host):
    folder, image = download("microsoft/resnet-50"), picture(300, 200, kind="JPEG")
    expected = close_to(pipeline("image-classification", folder)(opened(image)))
    with serve(folder, host=host) as server:
        assert server.post("/predictions/{}", files={"data": image}).json() == expected
        assert server.post("/predictions/{}", content=image).json() == expected
        assert server.post("/predictions/{}", content=image[:500]).status_code == 400


@pytest.mark.parametrize("host", HOSTS)
def test_a_generators_folder_serves(host):
    folder = download("distilbert/distilgpt2")
    expected = pipeline("text-generation", folder)(TEXTS, max_new_tokens=6, do_sample=False)
    with serve(folder, "--set", "handler.max_new_tokens_limit=8", host=host) as server:
        assert server.predict(TEXTS, max_new_tokens=6) == expected
        assert server.v1(TEXTS, max_new_tokens=9).status_code == 400
