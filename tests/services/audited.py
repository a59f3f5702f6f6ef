"""A classifier whose int8 labels are right on clear inputs, and a toss-up on undecided ones."""

import os

import torch

from surehand import Handler, accelerate, metrics
from surehand.core.acceleration.float32 import wants_float32

WIDTH = 32
CALLS = metrics.Counter("audited_calls", "Calls of postprocess.")


def network():
    torch.manual_seed(0)
    return torch.nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)


def row_of(seed, margin):
    """A random row, for which float32 puts label 1 ahead by `margin`."""
    direction = WEIGHTS[1] - WEIGHTS[0]
    row = torch.randn(WIDTH, generator=torch.Generator().manual_seed(seed))
    return row + (margin - row @ direction) * direction / (direction @ direction)


WEIGHTS = network().weight


class Audited(Handler):
    """An item is a seed and a margin. With `fault`, it fails, but only in float32."""

    def load(self, model_dir, device):
        return accelerate(network(), torch.stack([row_of(seed, 1) for seed in range(8)]))

    def preprocess(self, item: tuple[int, float]):
        return row_of(*item).tolist()

    def predict(self, rows, fault: str = ""):
        if fault == "crash" and wants_float32.get():
            os._exit(9)
        if fault and wants_float32.get():
            raise ValueError(fault)
        return self.model(torch.tensor(rows))[:, :2].argmax(-1).tolist()

    def postprocess(self, label):
        CALLS.inc()
        return label
