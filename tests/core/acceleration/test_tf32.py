"""TF32, with torch's real switches and a simulation of the GPU's rounding."""

import logging
import subprocess
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from support.huggingface_models import TEXTS, text_model
from surehand import Handler, TextClassifier
from surehand.core.acceleration.plan import AccelerationPlan, use_plan
from surehand.core.settings import Settings
from surehand.testing import Client


def switches():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


class SimulatedTF32(TorchFunctionMode):
    """Like cuBLAS, it obeys the switch, and uses TF32 only for a product that is large enough."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_large = function is torch.nn.functional.linear and args[0].shape[:-1].numel() > 8
        if is_large and torch.backends.cuda.matmul.allow_tf32:
            rounded = ((each.view(torch.int32) & ~0x1FFF).view(torch.float32) for each in args[:2])
            args = (*rounded, *args[2:])
        return function(*args, **kwargs or {})


@pytest.fixture
def tf32_is_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    with SimulatedTF32():
        yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize(("family", "is_safe"), [("Bert", 1), ("Albert", 1), ("ConvBert", 0)])
@pytest.mark.usefixtures("tf32_is_on")
def test_the_checks_on_padding_give_the_same_result_under_tf32(family, is_safe, caplog):
    with caplog.at_level(logging.INFO, "surehand"):
        Client(TextClassifier, text_model(f"{family}ForSequenceClassification")).predict(TEXTS)
    assert ("one at a time" not in caplog.text) == is_safe
    assert "Computing on padding too" not in caplog.text
    assert switches() == (True, True)


def load_on_a_gpu(precision, load=lambda: None):
    plan = AccelerationPlan(Settings(precision=precision), "cuda:0")
    with use_plan(plan):
        load()
    return plan


@pytest.fixture
def capability(monkeypatch):
    reported = [9, 0]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: tuple(reported))
    yield reported
    load_on_a_gpu("native")


@pytest.mark.usefixtures("capability")
def test_the_precision_sets_torchs_switches_and_native_leaves_them():
    default = switches()
    load_on_a_gpu("tf32").check_honoured("Own")
    assert switches() == (True, True)
    load_on_a_gpu("float32", lambda: torch.set_float32_matmul_precision("high"))
    assert switches() == (False, False)
    load_on_a_gpu("native")
    assert switches() == default


def test_an_older_gpu_says_that_it_has_no_tf32(capability):
    capability[0] = 7
    assert load_on_a_gpu("tf32").fallbacks == ["this GPU has no TF32 instructions"]


def test_a_users_handler_takes_tf32_with_no_code(caplog):
    class Echo(Handler):
        def predict(self, items):
            return items

    assert Client(Echo, device="cpu", precision="tf32").predict([1]) == [1]
    assert "TF32 needs an NVIDIA GPU" in caplog.text


MIXED_SWITCHES = """
import torch
from surehand.core.acceleration.tf32 import full_float32
b = torch.backends
def state():
    return [x.fp32_precision for x in (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul)]
for change in (
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(change)
    before = state()
    with full_float32():
        assert state() == ["ieee"] * 4
        assert not b.cuda.matmul.allow_tf32 and not b.cudnn.allow_tf32
    assert state() == before, change
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_users_own_switches_come_back_whichever_of_torchs_ways_set_them():
    subprocess.run([sys.executable, "-c", MIXED_SWITCHES], check=True, timeout=120)
