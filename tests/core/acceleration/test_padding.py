import pytest
import torch

from surehand.core.acceleration.float32 import wants_float32
from surehand.core.acceleration.padding import padding_is_safe


def longest(texts):
    return max(map(len, texts))


@pytest.mark.parametrize(
    ("row", "dtype", "is_safe"),
    [
        (lambda text, width: [1.0, len(text)], torch.float32, True),
        (lambda text, width: float(len(text)), torch.float32, True),
        (lambda text, width: [1.0] * len(text) + [0.0] * (width - len(text)), torch.float32, True),
        (lambda text, width: [1.0, len(text) / width], torch.float32, False),
        (lambda text, width: [width * (len(text) % 2 == 0)], torch.float32, False),
        (lambda text, width: [1 + width * 1e-5], torch.float32, False),
        (lambda text, width: [1 + width * 1e-5], torch.bfloat16, True),
        (lambda text, width: [float("nan")], torch.float32, False),
    ],
    ids=["vector", "score", "per token", "mean", "even lengths", "drift", "rounding", "nan"],
)
def test_padding_is_safe_if_it_changes_no_more_than_rounding(row, dtype, is_safe):
    def run(texts):
        assert wants_float32.get()
        return torch.tensor([row(text, longest(texts)) for text in texts])

    assert padding_is_safe(run, dtype) is is_safe
    assert not wants_float32.get()


def test_a_model_that_refuses_a_batch_is_not_safe():
    def run(texts):
        raise ValueError("no pad token")

    assert not padding_is_safe(run, torch.float32)
    assert not wants_float32.get()
