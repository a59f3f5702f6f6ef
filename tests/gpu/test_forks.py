"""CUDA and torch's threads do not survive a fork."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import faulty_handlers
from support.forks import in_forked_child, in_new_process
from support.huggingface_models import close_to
from surehand import Handler
from surehand.testing import Client

pytestmark = pytest.mark.gpu


class Doubler(Handler):
    def load(self, model_dir, device):
        return torch.tensor(2)

    def predict(self, numbers: list[int]):
        return [[self.model * number, str(self.model.device)] for number in numbers]


def test_a_wrapper_that_forks_in_predict_answers_any_number_of_texts(with_pool, device):
    requests = [[f"text {number}" for number in range(size)] for size in (1, 8, 9, 1000)]

    async def submit(pool):
        return [await pool.submit(texts) for texts in requests]

    file, wrapper = Path(faulty_handlers.__file__), faulty_handlers.ForkingWrapper()
    for texts, answers in zip(
        requests, with_pool(file, "Forking", submit, threads=2, chunk_timeout=20)
    ):
        assert [each["scores"] for each in answers] == close_to(wrapper.predict_without_fork(texts))
        assert {each["device"] for each in answers} == {device}


def test_a_model_loaded_before_a_fork_names_the_cause_in_the_child_and_works_in_the_parent(device):
    client = Client(Doubler, device=device)
    assert "preload_model=false" in in_forked_child(lambda: client.predict([1]))
    assert client.predict([1]) == [[2, device]]


def test_a_load_in_a_child_forked_after_cuda_started_names_the_cause(device, monkeypatch):
    class OnCuda(Doubler):
        def load(self, model_dir, device):
            torch.cuda.init()

    torch.ones(1, device=device)
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    error = in_forked_child(lambda: Client(OnCuda, device=device).predict([1]))
    assert error.startswith("SetupError: ")
    assert "CUDA was used before this process was forked" in error


def preload_and_fork(device, folder):
    """Do what Multi Model Server does with `preload_model=true` and two workers."""
    os.environ["SUREHAND_DEVICE"] = device
    context = type("Context", (SimpleNamespace,), {"__module__": "mms.context"})(
        system_properties={"model_dir": str(folder), "gpu_id": None},
        model_name="model",
        manifest=None,
    )
    handler = Doubler()
    handler.initialize(context)
    answers = [in_forked_child(lambda: handler.predict([3])[0][1]) for _ in range(2)]
    return answers, hasattr(handler, "model"), torch.cuda.is_initialized()


def test_a_parent_that_preloads_leaves_the_device_to_its_workers(device, tmp_path):
    assert in_new_process(preload_and_fork, device, tmp_path) == ([device, device], False, False)
