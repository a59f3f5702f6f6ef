"""The `fp16` that a model was saved with. The GPU is a stand-in."""

import pytest
import torch

from support.precisions import product_dtypes
from support.simple_models import change_saved_args, classifier, sentences
from surehand import SimpleClassifier
from surehand.core.acceleration.plan import AccelerationPlan, use_plan
from surehand.core.settings import Settings
from surehand.testing import Client, RequestError


@pytest.fixture(scope="module")
def folder():
    return classifier()[1]


@pytest.mark.parametrize(
    ("fp16", "device", "precision", "dtype"),
    [
        (True, "cuda:0", "native", torch.float16),
        (False, "cuda:0", "native", torch.float32),
        (True, "cuda:0", "float32", torch.float32),
        (True, "cpu", "native", torch.float32),
    ],
)
def test_it_applies_on_a_gpu_unless_a_precision_is_set(folder, fp16, device, precision, dtype):
    change_saved_args(folder, fp16=fp16)
    handler = SimpleClassifier()
    handler.device, handler.options = "cpu", {}
    # Only `load` is told of the GPU, so the weights and the inputs stay on the CPU.
    with use_plan(AccelerationPlan(Settings(precision=precision), "cpu")):
        handler.model = handler.load(folder, device)
    with torch.inference_mode(), product_dtypes() as seen:
        handler.predict([handler.preprocess(text) for text in sentences(3, 9)])
    assert seen == {dtype}


def test_an_overflow_gives_an_error_and_not_a_label(folder):
    client = Client(SimpleClassifier, folder, device="cpu")
    wrapper = client.handler.model
    wrapper.args.fp16 = True
    wrapper.model.bert.encoder.layer[0].output.dense.weight.data *= 1e7
    with pytest.raises(RequestError, match=r"overflow float16.*precision: float32"):
        client.predict(sentences(9))
