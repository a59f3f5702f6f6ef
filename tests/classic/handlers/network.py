"""The --model-file of the eager archive. Its sums are exact, so answers compare as bytes."""

import torch


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, rows):
        return self.layer(rows)
