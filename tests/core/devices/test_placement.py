import logging
import warnings
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from surehand import place
from surehand.testing import SetupError


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.Dropout())


def where(module):
    return {tensor.device.type for tensor in module.parameters()}


def quantised():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.ao.quantization.quantize_dynamic(net(), {nn.Linear})


class Wrapper:
    def __init__(self, device, **held):
        self.device = device
        vars(self).update(held)

    @property
    def expensive(self):
        raise AssertionError("a property was read")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [net, lambda: torch.jit.script(net())])
def test_a_module_moves_and_stops_training(make):
    module = make()
    assert place(place(module, "meta"), "meta") is module
    assert where(module) == {"meta"}
    assert not module.training


def test_an_exported_module_moves_though_it_refuses_eval():
    module = torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),)).module()
    assert where(place(module, "meta")) == {"meta"}


def test_containers_keep_their_shape_and_their_tensors_move():
    pair = namedtuple("Pair", "module mean")(net(), torch.ones(2))
    model = {"pair": pair, "labels": ["a", "b"], "scale": torch.ones(1)}
    model["self"] = model
    assert place(model, "meta") is model
    assert where(model["pair"].module) == {"meta"}
    assert model["pair"].mean.is_meta
    assert model["scale"].is_meta
    assert model["labels"] == ["a", "b"]


@pytest.mark.parametrize(
    ("before", "after"),
    [("cpu", "meta"), (torch.device("cpu"), torch.device("meta")), (None, None)],
)
def test_a_wrapper_learns_its_device_in_the_form_that_it_keeps(before, after):
    inner = Wrapper(before, heads={"a": [net()]})
    outer = Wrapper(before, inner=inner, encoder=net(), sensor=Wrapper("/dev/video0"))
    inner.parent = outer
    place(outer, "meta")
    assert where(outer.encoder) == where(inner.heads["a"][0]) == {"meta"}
    assert outer.device == inner.device == after
    assert outer.sensor.device == "/dev/video0"


def test_slots_and_frozen_dataclasses_are_wrappers_too():
    @dataclass(frozen=True, slots=True)
    class Bundle:
        module: nn.Module
        device: str

    bundle = place(Bundle(net(), "cpu"), "meta")
    assert (where(bundle.module), bundle.device) == ({"meta"}, "meta")


def test_a_module_that_remembers_a_device_is_told():
    module = net()
    module.device = torch.device("cpu")
    assert place(module, "meta").device.type == "meta"


def test_data_parallel_runs_on_the_one_device():
    parallel = nn.DataParallel(net())
    parallel.device_ids, parallel.src_device_obj = [0, 1], torch.device("cuda:0")  # as on two GPUs
    place(Wrapper("cuda", detector=parallel), "cpu")
    assert parallel(torch.ones(3, 2)).shape == (3, 2)


def mapped():
    module = net()
    module.hf_device_map = {"": "cpu"}
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (quantised, "quantised"),
        (lambda: torch.jit.script(quantised()), "quantised"),
        (mapped, "device_map"),
    ],
)
def test_what_must_not_move_keeps_its_whole_wrapper_in_place(make, reason, caplog):
    wrapper, free = Wrapper("cpu", fixed=make(), other=net()), net()
    with caplog.at_level(logging.INFO, "surehand"):
        place([wrapper, free], "meta")
    assert (wrapper.device, where(wrapper.other)) == ("cpu", {"cpu"})
    assert not wrapper.other.training
    assert where(free) == {"meta"}
    assert "Leaving Wrapper where it is" in caplog.text
    assert reason in caplog.text


def test_a_registered_wrapper_is_moved_by_its_own_function_wherever_it_is():
    class Session:
        def __init__(self):
            self.provider, self.private = None, net()

    @place.register(Session)
    def _(session, device):
        session.provider = device

    holder = Wrapper("cpu", session=type("Derived", (Session,), {})())
    place(holder, "meta")
    assert (holder.session.provider, holder.device) == ("meta", "meta")
    assert where(holder.session.private) == {"cpu"}


class Quantised(nn.Linear):
    """Marked as transformers marks a quantised model. Some formats refuse every move."""

    def __init__(self, can_move=True, **marks):
        super().__init__(2, 2)
        vars(self).update(is_quantized=True, can_move=can_move, **marks)

    def to(self, device):
        if not self.can_move:
            raise ValueError("`.to` is not supported for `8-bit` bitsandbytes models")
        return super().to(device)


@pytest.mark.parametrize("marks", [{}, {"hf_device_map": {"": "cpu"}}])
def test_a_model_that_transformers_quantised_moves(marks):
    wrapper = place(Wrapper("cpu", model=Quantised(**marks)), "meta")
    assert (where(wrapper.model), wrapper.device) == ({"meta"}, "meta")


def test_a_quantised_model_that_cannot_move_names_the_cure_unless_it_is_there():
    assert where(place(Quantised(can_move=False), "cpu")) == {"cpu"}
    with pytest.raises(SetupError, match="device_map=device"):
        place(Quantised(can_move=False), "meta")
