import copy
import os

import pytest
import torch
from torch import nn

from surehand.core.acceleration import packed_linear
from surehand.core.acceleration.packed_linear import PackedForward, pack_linear_layers

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@pytest.fixture
def network(monkeypatch):
    """Packed whether or not that is faster on this CPU."""
    monkeypatch.setattr(
        packed_linear, "_best_seconds", lambda forward, _: isinstance(forward, nn.Module)
    )
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(256, 300), nn.GELU(), nn.Linear(300, 256, bias=False), nn.Linear(256, 2)
    )


def packed_layers(network):
    return [isinstance(vars(layer).get("forward"), PackedForward) for layer in network]


@pytest.mark.parametrize("shape", [(256,), (1, 256), (0, 256), (3, 70, 256), (2, 3, 5, 256)])
def test_answers_are_the_layers_own(network, shape):
    original, rows = copy.deepcopy(network), torch.randn(*shape, 2)[..., 0]  # not contiguous
    pack_linear_layers(network)
    assert packed_layers(network) == [True, False, True, False]
    with torch.inference_mode():
        torch.testing.assert_close(network(rows), original(rows))


@pytest.mark.skipif(not HAS_BFLOAT16, reason="needs bfloat16 instructions")
def test_bfloat16_layers_are_packed_too(network):
    original, rows = copy.deepcopy(network.bfloat16()), torch.randn(9, 256).bfloat16()
    pack_linear_layers(network)
    assert packed_layers(network) == [True, False, True, False]
    with torch.inference_mode():
        torch.testing.assert_close(network(rows), original(rows), atol=0.01, rtol=0.02)


def test_the_kernel_caches_are_bounded_unless_the_user_chose(network, monkeypatch):
    monkeypatch.setattr(os, "environ", {"LRU_CACHE_CAPACITY": "9"})
    pack_linear_layers(network)
    assert os.environ == {"LRU_CACHE_CAPACITY": "9", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "192"}


def test_later_changes_to_the_weights_are_followed(network):
    pack_linear_layers(network)
    layer, rows = network[2], torch.ones(1, 300)
    with torch.no_grad():
        before = layer(rows)
        layer.weight *= 2
        torch.testing.assert_close(layer(rows), before * 2)
        assert layer.double()(rows.double()).dtype is torch.float64
        assert layer.float().to("meta")(rows.to("meta")).is_meta


def test_gradients_still_flow(network):
    pack_linear_layers(network)
    network(torch.ones(1, 256)).sum().backward()
    assert network[0].weight.grad.any()


@pytest.mark.parametrize(("name", "value"), [("_MAX_BYTES", 1000), ("_best_seconds", lambda *_: 1)])
def test_a_large_model_or_a_cpu_that_does_not_gain_is_left_alone(network, monkeypatch, name, value):
    monkeypatch.setattr(packed_linear, name, value)
    pack_linear_layers(network)
    assert not any(packed_layers(network))


def test_a_packed_model_can_be_copied_and_changed_through_data(network):
    pack_linear_layers(network)
    rows = torch.ones(1, 300)
    with torch.no_grad():
        before, clone = network[2](rows), copy.deepcopy(network)
        network[2].weight.data.mul_(3)
        torch.testing.assert_close(network[2](rows), before * 3)
        torch.testing.assert_close(clone[2](rows), before)
