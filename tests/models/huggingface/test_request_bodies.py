"""The bodies that Hugging Face's and KServe's clients send, to ready-made handlers."""

import base64

import pytest
from huggingface_hub import InferenceClient

from support import huggingface_models as tiny
from support.bodies import send
from support.huggingface_models import close_to, picture
from support.servers import serve
from surehand import AnyPipeline, ImageClassifier
from surehand.testing import Client, RequestError

PICTURE = picture()
B64 = base64.b64encode(PICTURE).decode()
TOP = {"top_k": 1}


@pytest.fixture(scope="module")
def image_model():
    return tiny.vision_model("ViTForImageClassification", image_size=32, patch_size=16)


@pytest.mark.parametrize("handler", [ImageClassifier, AnyPipeline])
def test_one_picture_gets_one_answer_however_it_is_sent(image_model, handler):
    client = Client(handler, image_model)
    (best,) = client.predict([PICTURE], **TOP)
    assert send(client, json={"inputs": B64, "parameters": TOP}) == best
    assert send(client, files={"file": ("a.png", PICTURE)}, data=TOP) == best
    for item in ({"data": B64}, {"image": {"b64": B64}}, {"image": f"data:image/png;base64,{B64}"}):
        assert send(client, json={"instances": [item], "parameters": TOP})["predictions"] == [best]
    with pytest.raises(RequestError, match='parameter "topk"'):
        send(client, files={"file": ("a.png", PICTURE)}, data={"topk": "1"})


def test_a_text_pipeline_does_not_read_a_pictures_base64_as_text():
    client = Client(AnyPipeline, tiny.text_model("BertForMaskedLM"))
    assert send(client, json={"inputs": "a [MASK]"}) == client.predict(["a [MASK]"])[0]
    with pytest.raises(RequestError, match="expected text"):
        send(client, json={"image": B64})


@pytest.mark.slow
def test_hugging_faces_client(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serve(tiny.text_model("BertForSequenceClassification")) as server:
        client = InferenceClient(f"{server.url}/predictions/{server.name}", token="unused")
        for parameters in ({}, {"top_k": 2}):
            labels = client.text_classification("a good film", **parameters)
            (expected,) = server.predict(["a good film"], top_k=parameters.get("top_k", 1))
            assert [{"label": each.label, "score": each.score} for each in labels] == close_to(
                expected
            )
