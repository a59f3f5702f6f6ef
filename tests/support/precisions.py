"""Ways to see which precision a model really computes in, and how much memory it holds."""

import gc
from contextlib import contextmanager
from unittest import mock

import torch
import transformers
from torch.overrides import TorchFunctionMode

from surehand.core.acceleration import backends
from surehand.models.huggingface import pretrained
from surehand.testing import Client


def client_in(precision, handler, folder, **settings):
    """A client on the CPU. torch emulates half precision where there are no instructions for it."""
    with mock.patch.object(backends, "_cpu_has", return_value=True):
        return Client(handler, folder, device="cpu", precision=precision, **settings)


@contextmanager
def product_dtypes():
    """Yield a set that gains the result's type for each linear layer or convolution that runs."""
    seen = set()

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if any(name in function.__name__ for name in ("linear", "addmm", "conv2d")):
                seen.add(result.dtype)
            return result

    with Watcher():
        yield seen


def assert_serves_in(precision, handler, folder, items=None, **settings):
    """Check that the handler answers in this precision, and return its answers."""
    client = client_in(precision, handler, folder, **settings)
    with product_dtypes() as seen:
        answers = client.predict(items or client.handler.examples)
    assert seen == {getattr(torch, precision)}
    return answers


def live_tensor_bytes():
    gc.collect()
    tensors = (
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    )
    plain = (each for each in tensors if each.is_cpu and each.layout == torch.strided)
    return sum({each.untyped_storage()._cdata: each.nbytes for each in plain}.values())


def load_directly(device, monkeypatch):
    """Return the device that loads should name, and a list of each one's map and real devices."""
    if device == "cpu":
        device = "cpu:0"  # surehand loads onto this name as it loads onto a GPU.
        monkeypatch.setattr(pretrained, "first_device", lambda *_: device)
    base, loads = transformers.PreTrainedModel, []
    original = base.from_pretrained.__func__

    def from_pretrained(cls, *arguments, **keywords):
        loaded = original(cls, *arguments, **keywords)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        loads.append((keywords.get("device_map"), {str(w.device) for w in model.parameters()}))
        return loaded

    monkeypatch.setattr(base, "from_pretrained", classmethod(from_pretrained))
    return device, loads
