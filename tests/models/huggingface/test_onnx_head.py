"""The head rules out tokens in int8, and must still pick the token that float32 picks."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from surehand.core.acceleration import decoder_kernels
from surehand.core.acceleration.onnx_graph import Graph
from surehand.models.huggingface.decoding.onnx.head import Head
from surehand.models.huggingface.decoding.passes import Row

WIDTH, TOKENS, ROWS = 64, 3000, 40


@pytest.fixture(autouse=True, params=["this CPU", "no VNNI"], scope="module")
def cpu(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "no VNNI":
            patch.setattr(decoder_kernels, "cpu_has_vnni", lambda: False)
        yield


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def scales():
    """Return the weights of the norm before the head. Some are negative, and some zero."""
    return random(WIDTH, seed=1).mul(3).round()


def head_of(weight, bias=None, is_int8=False):
    layer, norm = torch.nn.Linear(WIDTH, len(weight), bias=False), torch.nn.LayerNorm(WIDTH)
    layer.weight.data, layer.bias = weight, bias
    norm.weight.data = scales()
    return Head(layer, norm, is_int8)


def greedy(count=ROWS):
    return [Row([], [], needs_logits=False) for _ in range(count)]


def near_ties():
    """Return weights in groups of ten nearly equal rows, which int8 cannot tell apart."""
    return random(TOKENS // 10, WIDTH).repeat(10, 1) + random(TOKENS, WIDTH, seed=2) / 500


@settings(max_examples=40)
@given(st.sampled_from([2, 3, 4, 6, 64]), st.integers(0, 1000), st.integers(0, 3))
def test_no_product_is_above_its_bound(width, seed, spread):
    """With so few channels, some products come close to their bounds."""
    weight = random(1500, width, seed=seed) * (spread * random(width, seed=seed + 1)).exp()
    rows = random(200, width, seed=seed + 2) * (spread * random(200, 1, seed=seed + 3)).exp()
    graph, smoothing = Graph(is_int8=True), torch.linspace(1, 2, width)
    session = graph.session(graph.upper_bounds(graph.input("rows"), weight, smoothing))
    [bounds] = session.run(None, {"rows": rows.numpy()})
    largest = torch.outer(rows.norm(dim=1), weight.norm(dim=1))
    margins = (torch.from_numpy(bounds) - rows @ weight.T) / largest
    assert -1e-6 < margins.min() <= margins.max() < 0.1


def test_greedy_rows_get_the_tokens_of_float32_where_int8_would_give_others():
    weight, hidden = near_ties(), random(ROWS, WIDTH, seed=3) * scales()
    expected = (hidden.double() @ weight.double().T).argmax(1).tolist()
    in_int8 = head_of(weight, is_int8=True).run(hidden.numpy(), greedy())
    assert in_int8.argmax(1).tolist() != expected
    assert head_of(weight).run(hidden.numpy(), greedy()).tolist() == expected


def test_of_equal_tokens_the_first_wins():
    weight = torch.eye(WIDTH).repeat(2, 1)
    assert head_of(weight).run(weight[5:6].numpy(), greedy(1)).tolist() == [5]


@pytest.mark.parametrize("cause", ["sampling", "NaN", "too many ties", "bias", "faulty kernel"])
def test_otherwise_every_row_gets_its_logits(cause, monkeypatch):
    weight, hidden = near_ties(), random(ROWS, WIDTH, seed=3) * scales()
    rows, bias = greedy(), None
    if cause == "sampling":
        rows[7].needs_logits = True
    elif cause == "NaN":
        hidden[7, 3] = torch.nan
    elif cause == "too many ties":
        hidden[7] = 0
    elif cause == "bias":
        bias = torch.nn.Parameter(random(TOKENS))
    else:
        zero = Graph._zero
        wrong = iter([lambda graph: graph.constant(np.uint8(100)), zero])
        monkeypatch.setattr(Graph, "_zero", lambda graph: next(wrong)(graph))
    logits = head_of(weight, bias).run(hidden.numpy(), rows)
    expected = torch.nn.functional.linear(hidden, weight, bias).detach()
    np.testing.assert_allclose(logits, expected, atol=1e-4)
