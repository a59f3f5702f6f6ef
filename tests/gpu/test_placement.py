"""Each model, and each kind of wrapper around one, ends up on the worker's device."""

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from ready_made import CASES, LinearLayers, answers_on_the_cpu, ask, folder_of, leaves, load
from support.huggingface_models import TEXTS
from support.precisions import load_directly
from support.simple_models import open_wrapper, predict_alone
from surehand import Handler
from surehand.testing import Client

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", CASES)
def test_a_ready_made_handler_runs_there_and_gives_the_cpu_s_answers(name, device):
    client = load(name, device, precision="float32")
    assert leaves(ask(client, name)) == pytest.approx(leaves(answers_on_the_cpu(name)), abs=1e-3)
    with LinearLayers() as layers:
        ask(client, name)
    assert layers.devices == {device}


@pytest.mark.parametrize("name", ["TextClassifier", "TextGenerator", "AnyPipeline", "Embedder"])
def test_weights_are_loaded_straight_onto_the_device(name, device, monkeypatch):
    pytest.importorskip("accelerate", reason="transformers needs it to load onto a device")
    folder_of(name)
    target, loads = load_directly(device, monkeypatch)
    load(name, device)
    assert loads == [({"": target}, {device})]


class Holder:
    def __init__(self):
        torch.manual_seed(0)
        self.network, self.device = torch.nn.DataParallel(torch.nn.Linear(1, 2)), "cpu"
        # With one GPU, DataParallel has moved its module there.
        self.network.module.cpu()

    def __call__(self, texts):
        lengths = torch.tensor([[len(text) / 10] for text in texts], device=self.device)
        return (self.network.module if self.device == "cpu" else self.network)(lengths).tolist()


# For each wrapper, how a user's handler builds it on the CPU and how it calls it.
WRAPPERS = {
    "pipeline": (
        lambda: transformers.pipeline(
            "text-classification", folder_of("TextClassifier"), device="cpu"
        ),
        lambda pipeline, texts: pipeline(texts),
    ),
    "SentenceTransformer": (
        lambda: SentenceTransformer(folder_of("Embedder"), device="cpu"),
        lambda model, texts: model.encode(texts).tolist(),
    ),
    "CrossEncoder": (
        lambda: CrossEncoder(folder_of("Reranker"), device="cpu"),
        lambda model, texts: model.predict([["who?", text] for text in texts]).tolist(),
    ),
    "DataParallel": (Holder, lambda holder, texts: holder(texts)),
    "SimpleTransformers": (
        lambda: open_wrapper(
            "ClassificationModel", "bert", folder_of("SimpleClassifier"), {"fp16": False}
        ),
        lambda wrapper, texts: predict_alone(wrapper, texts)[1].tolist(),
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_that_load_returns_is_moved_there(name, device):
    build, call = WRAPPERS[name]
    wrapper = build()
    expected = call(wrapper, TEXTS)

    class Own(Handler):
        def load(self, model_dir, device):
            return wrapper

        def predict(self, texts: list[str]):
            return call(self.model, texts)

    client = Client(Own, device=device)
    with LinearLayers() as layers:
        answers = client.predict(TEXTS)
    assert layers.devices == {device}
    assert leaves(answers) == pytest.approx(leaves(expected), abs=1e-3)


def test_a_bare_cuda_call_lands_on_the_worker_s_gpu(device):
    class Bare(Handler):
        def predict(self, items):
            return [str(torch.ones(1).to(device.partition(":")[0]).device) for _ in items]

    assert Client(Bare, device=device).predict([1]) == [device]


def test_many_short_texts_get_the_answers_that_they_get_alone(device):
    """They are tokenised in batches, and copied to a GPU while it is still working."""
    client = load("TextClassifier", device)
    expected = leaves(answers_on_the_cpu("TextClassifier") * 400)
    assert leaves(client.predict(TEXTS * 400)) == pytest.approx(expected, abs=1e-4)
